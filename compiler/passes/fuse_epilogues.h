// Epilogue fusion. A GEMM adds the bias and applies the activation while its result is still in
// fast memory:
//
//   p = mul(x, w)
//   q = elementwise_add(p, b)      =>      y = fc(x, w, b, activation_type="tanh")
//   y = tanh(q)
#pragma once

#include "framework/program.h"

namespace lodflow {

/// Replaces a GEMM with a weight matrix, the addition of a bias right after it, and a sigmoid,
/// tanh or relu right after that, by one `fc`. It leaves them alone if a value in between is read
/// elsewhere or is among `kept`. Names must be unique.
void FuseEpilogues(ProgramDesc& program, const NameSet& kept);

}  // namespace lodflow
