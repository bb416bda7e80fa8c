// The GPU's kernels for values that are stored in 16 bits. `type` is float16 or bfloat16. They need
// Ampere.
#pragma once

#include <span>

#include "framework/tensor.h"
#include "operators/attention/position_bias.h"
#include "operators/sequence/layout.h"

namespace lodflow::cuda {

/// Float32 matrices of one shape, side by side, in `type`. The result is kept with their memory
/// until one is written. A vector is a matrix of one row.
Buffer JoinWeights(DeviceContext& device, std::span<const Tensor* const> parts, bool transposed,
                   DataType type);

void Round(DeviceContext& device, const float* values, int64_t count, DataType type, std::byte* to);

/// Attention that is not causal. The rows of q, k and v are `pitch` elements apart.
struct HalfAttention {
  DataType type;
  Sequences queries, keys;
  int64_t query_rows;
  const uint16_t *q, *k, *v;
  int64_t pitch;
  uint16_t* out;
  int heads;
  int head_width;  ///< 32 or 64.
  float scale;
  int window;
  PositionBias<const float> bias;
};
void Attend(DeviceContext& device, const HalfAttention& attention);

/// The layer norm of x + branch. Any pointer but `x` may be null.
struct ResidualNorm {
  DataType type;
  int64_t rows;
  int width;  ///< A multiple of 4, and at most 1,024.
  const float* x;
  const uint16_t* branch;
  const float *gain, *offset;
  float epsilon;
  float *sum, *y;
  uint16_t* half_y;
};
void Normalize(DeviceContext& device, const ResidualNorm& norm);

}  // namespace lodflow::cuda
