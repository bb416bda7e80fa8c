#pragma once

#include <cstdint>

namespace lodflow::simd {

/// out[i] = fmod(x[i], y[i]), plus y[i] if that is not zero and their signs differ.
void Remainders(const float* x, const float* y, float* out, int64_t count);

}  // namespace lodflow::simd
