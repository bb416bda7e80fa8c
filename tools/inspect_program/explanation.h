#pragma once

#include <string>

#include "framework/program.h"

namespace lodflow {

/// For each loop of a verified program, the path that it takes and what keeps it from a faster one.
/// With `passes`, it starts with the operators, and those that each pass removes and adds.
/// With a `loss`, the program is compiled for training.
std::string Explanation(const ProgramDesc& program, bool passes, const std::string& loss = "");

}  // namespace lodflow
