#pragma once

#include "platform/device_context.h"

namespace lodflow {

/// A DeviceContext whose GEMMs may multiply 16-bit copies of float32 operands. An operand that is
/// saved for a later GEMM can then be saved as that copy.
class RoundedOperands {
 public:
  /// Null for any other.
  static RoundedOperands* Of(DeviceContext& device) {
    return dynamic_cast<RoundedOperands*>(&device);
  }

  /// The size of the copy that a GEMM would make of `a`, or 0 if it would make none. Only its type
  /// and shape count.
  virtual int64_t BytesOfCopy(const Product& gemm) const = 0;
  virtual void WriteCopy(const Product& gemm, std::byte* to) = 0;
  /// As Multiply, where `a` is such a copy. The GEMM may have another `n`.
  virtual void MultiplyCopy(const Product& gemm) = 0;

 protected:
  ~RoundedOperands() = default;
};

}  // namespace lodflow
