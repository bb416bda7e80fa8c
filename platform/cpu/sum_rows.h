#pragma once

#include <cstdint>

namespace lodflow::simd {

/// out[j] = (x[0][j] + x[1][j] + ...) / divisor, for a dense matrix of at least one row.
void SumRows(const float* x, int64_t rows, int64_t width, float divisor, float* out);

}  // namespace lodflow::simd
