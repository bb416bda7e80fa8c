// A float32 vector times a square matrix, for one thread, in the widest instruction set that the
// processor has. They serve recurrences whose steps are too small for Gemm.
#pragma once

#include <cstdint>

namespace lodflow::simd {

/// The least `size` that these take.
inline constexpr int64_t kMinToPropagate = 4;

/// to[b] = Σ_a from[a] × matrix[a][b]
void PropagateSums(const float* from, const float* matrix, int64_t size, float* to);
/// to[b] = max_a from[a] + matrix[a][b]
void PropagateMaxima(const float* from, const float* matrix, int64_t size, float* to);

}  // namespace lodflow::simd
