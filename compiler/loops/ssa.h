// Conversion of a loop's block to static single assignment (SSA) form. If h is an outer variable:
//
//   h = mul(h, w)              h@1 = mul(h, w)
//   h = tanh(h)        =>      h@2 = tanh(h@1)
//                              h = assign(h@2)
#pragma once

#include <map>
#include <string>

#include "framework/program.h"

namespace lodflow {

/// Gives each value of a loop's block a variable of its own. An outer variable that the block
/// overwrites then means its value at the start of a step, and gets its last by an `assign` at the
/// end. Returns those last values. Gradients, and what is updated in place or by a nested block,
/// stay as they are.
std::map<std::string, std::string> ConvertToSsa(ProgramDesc& program, int block,
                                                const NameSet& feeds);

}  // namespace lodflow
