// x to a power that all elements share, and its gradient, each in one pass.
#pragma once

#include <cstdint>

namespace lodflow::simd {

void Pow(int threads, const float* x, float exponent, float* y, int64_t count);
/// dx = dy × factor × x^exponent
void PowGrad(int threads, const float* x, float factor, float exponent, const float* dy, float* dx,
             int64_t count);

}  // namespace lodflow::simd
