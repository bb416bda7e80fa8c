// Dynamic quantization of the GEMMs inside a recurrent operator, on the CPU. The states, the gates
// and all that is added to a GEMM's result stay in float32.
#pragma once

#include <string_view>

#include "platform/device_context.h"

namespace lodflow {
struct DotKernel;
struct OpDesc;
}  // namespace lodflow

namespace lodflow::recurrent {

/// The pass `quantize` sets this attribute to what operands may be rounded to: int8 or bfloat16.
inline constexpr std::string_view kOperands = "@OPERANDS@";

class Narrowing {
 public:
  Narrowing() = default;
  /// `op` may be null.
  explicit Narrowing(const OpDesc* op);

  /// Null if the GEMM keeps its operands. Only the weights' shape decides, so that a sequence's
  /// result depends neither on its batch nor on how a stream cuts it.
  const DotKernel* KernelFor(const Product& gemm) const;
  /// As the device's own, for a single GEMM that does not transpose `a` or accumulate.
  void Multiply(DeviceContext& device, const Product& gemm) const;

 private:
  const DotKernel* kernel_ = nullptr;
};

}  // namespace lodflow::recurrent
