// Copies of float32 matrices in 16 bits, for cuBLAS to multiply.
#pragma once

#include "platform/device_context.h"

namespace lodflow::cuda {

struct FloatMatrix {
  bool operator==(const FloatMatrix&) const = default;

  const void* data;
  int64_t rows, columns, pitch;
};

/// In float16, the values are scaled so that the largest is near the top of the range.
struct RoundedMatrix {
  /// `type` is kFloat16 or kBFloat16, and needs Ampere.
  RoundedMatrix(DeviceContext& device, const FloatMatrix& source, OperandType type);

  FloatMatrix source;
  int64_t pitch;
  Buffer values;
  /// A float that undoes the scale, if there is one.
  Buffer inverse_scale;
};

/// Three floats on the device: the factor for the product of two scaled matrices, 0 and 1.
Buffer GemmFactors(DeviceContext& device, const RoundedMatrix& a, const RoundedMatrix& b);

}  // namespace lodflow::cuda
