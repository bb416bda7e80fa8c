// GEMMs whose operands are stored in 16 bits, with fused epilogues.
#pragma once

#include "platform/cuda/kernel_chain.h"

namespace lodflow::cuda {

/// c[m, n] = activation(a[m, k] · b[k, n] + bias). All that is not a number of rows of a batch is a
/// multiple of 8. That number is m, or with `transpose_a` it is k.
struct HalfGemm {
  enum class Activation : uint8_t { kNone, kRelu, kGelu };

  /// Ragged batches all differ in their rows. One algorithm serves those up to this, within an
  /// eighth.
  static int64_t MostRowsLike(int64_t rows);

  DataType operands;  ///< float16 or bfloat16.
  DataType result;    ///< That, or float32. The bias has this type too.
  int64_t m, n, k;
  const void* a;
  const void* b;
  const void* bias;
  void* c;
  /// GELU has its tanh form, which differs by less than float16's rounding of 1.
  Activation activation = Activation::kNone;
  /// If given, it gets what GELU is applied to.
  void* sums = nullptr;

  /// As in a Product.
  bool transpose_a = false, transpose_b = false;
  int64_t a_pitch = 0, b_pitch = 0;
  struct {
    int64_t count = 1;
    int64_t a = 0, b = 0;
  } batch;
};

/// With cuBLASLt.
void Multiply(DeviceContext& device, const HalfGemm& gemm);

/// With a kernel of our own, which can be a node of a graph. It is for few rows, and takes none of
/// the settings after `activation`. No kernel of the chain may write b or the bias.
void Multiply(KernelChain& chain, const HalfGemm& gemm);

}  // namespace lodflow::cuda
