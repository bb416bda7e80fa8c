#include "operators/recurrent/engine/narrowing.h"

#include <algorithm>

#include "framework/program.h"
#include "platform/cpu/narrow_gemm.h"

namespace lodflow::recurrent {
namespace {

// With a smaller matrix, rounding a row costs as much as the product saves.
constexpr int64_t kLeastSide = 64;
constexpr int64_t kLeastWeights = 1 << 15;

}  // namespace

Narrowing::Narrowing(const OpDesc* op) {
  const Attribute* type = op != nullptr ? op->FindAttr(kOperands) : nullptr;
  if (type == nullptr) return;
  const auto kernels = type->As<DataType>() == DataType::kInt8 ? Int8Kernels() : BFloat16Kernels();
  if (!kernels.empty()) kernel_ = &kernels.front();
}

const DotKernel* Narrowing::KernelFor(const Product& gemm) const {
  const bool gains = std::min(gemm.k, gemm.n) >= kLeastSide && gemm.k * gemm.n >= kLeastWeights &&
                     gemm.k <= kDeepestInt8Gemm;
  return gains && gemm.type == DataType::kFloat32 ? kernel_ : nullptr;
}

void Narrowing::Multiply(DeviceContext& device, const Product& gemm) const {
  const DotKernel* kernel = device.place().is_host() ? KernelFor(gemm) : nullptr;
  if (kernel == nullptr) return device.Multiply(gemm);
  NarrowGemm(*kernel, gemm, false, device.allocator(), device.threads);
}

}  // namespace lodflow::recurrent
