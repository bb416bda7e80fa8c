// x Φ(x) and its gradient, each in one pass.
#pragma once

#include <cstdint>

namespace lodflow::simd {

void Gelu(int threads, const float* x, float* y, int64_t count);
void GeluGrad(int threads, const float* x, const float* dy, float* dx, int64_t count);

}  // namespace lodflow::simd
