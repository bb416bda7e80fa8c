// Elementwise fusion, also called vertical or producer-consumer fusion. One loop over the elements
// replaces several, and the values in between never reach memory:
//
//   s = elementwise_add(x, b)
//   g = sigmoid(s)                 =>      y = @fused(x, b)
//   y = elementwise_mul(s, g)
#pragma once

#include "framework/program.h"

namespace lodflow {

/// In every block, replaces each connected group of floating elementwise operators by one `@fused`,
/// if only the last one's result is used elsewhere or is among `kept`. Names must be unique.
void FuseElementwise(ProgramDesc& program, const NameSet& kept);

}  // namespace lodflow
