// Copies of float32 matrices in 16 bits, for cuBLAS to multiply.
#pragma once

#include "platform/device_context.h"

namespace lodflow::cuda {

struct FloatMatrix {
  bool operator==(const FloatMatrix&) const = default;

  const void* data;
  int64_t rows, columns, pitch;
};

/// In float16, the values are scaled so that the largest is near the top of the range. They are
/// followed by two floats: one that undoes the scale, and the scale.
struct RoundedMatrix {
  /// Rows are padded to a multiple of this, which is 16 bytes.
  static constexpr int kRun = 8;

  int64_t pitch() const { return (source.columns + kRun - 1) / kRun * kRun; }
  int64_t bytes() const { return 2 * source.rows * pitch() + 16; }
  float* scales() const { return reinterpret_cast<float*>(values + 2 * source.rows * pitch()); }

  /// `type` is kFloat16 or kBFloat16, and needs Ampere.
  void Write(DeviceContext& device, OperandType type) const;

  FloatMatrix source;
  std::byte* values = nullptr;
  /// What holds the values, unless the caller does.
  Buffer memory = {};
};

/// Three floats on the device: the factor for the product of two scaled matrices, 0 and 1.
Buffer GemmFactors(DeviceContext& device, const RoundedMatrix& a, const RoundedMatrix& b);

}  // namespace lodflow::cuda
