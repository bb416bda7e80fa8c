// Batching of weight gradients across time steps. Many thin GEMMs in a loop's gradient become one
// large GEMM after it:
//
//   while_grad                                while_grad
//       h@GRAD, part = mul_grad(h, w, g)          factors = @collect_factors(h, g)
//       w@GRAD = sum(w@GRAD, part)       =>       h@GRAD = mul_grad(h, w, g)
//                                             part = @multiply_factors(w, factors)
//                                             w@GRAD = sum(w@GRAD, part)
#pragma once

#include "framework/program.h"

namespace lodflow {

/// The gradient of a weight that a `while` multiplies by, and does not write, is a sum over its
/// steps of Xᵀ · Out@GRAD. This makes each step only collect the two factors, and multiplies once
/// after `while_grad`. The gradient of anything else that the loop only reads is summed pairwise,
/// so that it stays accurate over many steps. The program must come from AppendBackward.
void DeferWeightGradients(ProgramDesc& program);

}  // namespace lodflow
