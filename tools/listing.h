#pragma once

#include <string>

#include "framework/program.h"

namespace lodflow {

/// A program for people to read: its inputs, parameters and fetches, then its operators with the
/// shape and LoD depth of each result. Shapes are inferred, or as declared if some operator is
/// unknown. The program's blocks must be linked.
std::string Listing(const ProgramDesc& program);

}  // namespace lodflow
