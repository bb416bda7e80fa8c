// The GPU's kernels for values that are stored in 16 bits. They need Ampere. `type` is float16 or
// bfloat16, and gradients have only the second. Widths are multiples of 4.
#pragma once

#include <span>

#include "framework/tensor.h"
#include "operators/attention/position_bias.h"
#include "operators/attention/weight_dropout.h"
#include "operators/sequence/layout.h"
#include "platform/cuda/half_gemm.h"

namespace lodflow::cuda {

/// Float32 matrices of one shape, side by side, in `type`. A vector is a matrix of one row.
struct JoinedWeights {
  /// The result is kept with their memory until one is written.
  Buffer Kept(DeviceContext& device) const;
  /// Inside a GroupedLaunch, this is one launch for all.
  void WriteTo(DeviceContext& device, std::byte* to) const;

  std::span<const Tensor* const> parts;
  bool transposed;
  DataType type;
};

void Round(KernelChain& chain, const float* values, int64_t count, DataType type, void* to);

/// From the gradient of a dense layer's result to that of its sums, and of its bias.
struct EpilogueGradient {
  int64_t rows, width;
  DataType given_type;
  const void* given;
  HalfGemm::Activation activation;
  const void* activated;  ///< The sums for GELU, and the result for ReLU.
  void* sums;             ///< Null if they would equal `given`.
  float* bias;            ///< May be null.
};
void Differentiate(KernelChain& chain, const EpilogueGradient& gradient);

/// GEGLU: y = gelu(a) × b, where a row of x is a and then b.
struct Gate {
  DataType type;
  int64_t rows, width;  ///< Those of y.
  const void* x;
  void* y;
};
void Apply(KernelChain& chain, const Gate& gate);
/// Here y is the gradient of y.
void Differentiate(KernelChain& chain, const Gate& gate, void* dx);

/// rotary_embedding of the first two thirds of each row, which are the queries and keys.
struct Rotation {
  DataType type;
  int64_t rows;
  int width, pairs;
  const void* x;
  const float *cos, *sin;
  void* y;
  bool inverse = false;
};
void Apply(KernelChain& chain, const Rotation& rotation);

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
  /// For a gradient: each query's and head's log-sum-exp, in base 2.
  float* log_sums = nullptr;
  WeightDropout dropout = {};
};
void Apply(KernelChain& chain, const HalfAttention& attention);

struct AttentionGradients {
  int64_t key_rows;
  const uint16_t* out;
  uint16_t *q, *k, *v;
  float* bias;  ///< May be null.
};
void Differentiate(KernelChain& chain, const HalfAttention& attention, const AttentionGradients& d);

/// The layer norm of x + dropout(branch). Any pointer but `x` may be null.
struct ResidualNorm {
  DataType type;
  int64_t rows;
  int width;  ///< At most 1,024.
  const float* x;
  const void* branch;
  const float *gain, *offset;
  float epsilon;
  float *sum, *y;
  void* half_y;
  /// As in the dropout operator.
  double dropout_prob = 0;
  RandomStream random = {};
  uint8_t* mask = nullptr;
};
void Apply(KernelChain& chain, const ResidualNorm& norm);

/// Any may be null.
struct NormGradients {
  const float *sum, *y;
  const void* half_y;
  float* x;
  void* branch;
  float* gain_and_offset;
};
/// Here x is what was the sum.
void Differentiate(KernelChain& chain, const ResidualNorm& norm, const NormGradients& d);

}  // namespace lodflow::cuda
