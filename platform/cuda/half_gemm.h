// GEMMs whose operands are stored in 16 bits, with cuBLASLt's epilogues.
#pragma once

#include "platform/device_context.h"

namespace lodflow::cuda {

/// c[m, n] = activation(a[m, k] · b[k, n] + bias). k and n are multiples of 8.
struct HalfGemm {
  enum class Activation : uint8_t { kNone, kRelu, kGelu };
  static constexpr int64_t kWorkspace = 8 << 20;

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
  Activation activation;
  /// kWorkspace bytes. If null, they come from the device's allocator.
  std::byte* workspace = nullptr;
};

void Multiply(DeviceContext& device, const HalfGemm& gemm);

}  // namespace lodflow::cuda
