#pragma once

#include "framework/program.h"

namespace lodflow {

/// Replaces a product with a weight matrix, the addition of a bias right after it, and a sigmoid,
/// tanh or relu right after that, by one `fc`. It leaves them alone if a value in between is read
/// elsewhere or is among `kept`. Names must be unique.
void FuseEpilogues(ProgramDesc& program, const NameSet& kept);

}  // namespace lodflow
