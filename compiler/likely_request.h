#pragma once

#include "compiler/pipeline.h"

namespace lodflow {

/// The request with which to explain a verified program before any run. It is for the CPU, and
/// feeds the inputs as they are declared. Unless there are `fetches`, it fetches the outputs and
/// whatever nothing reads.
CompileRequest LikelyRequest(const ProgramDesc& program, const Names& fetches = {});

}  // namespace lodflow
