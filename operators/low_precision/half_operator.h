// What the operators of a transformer with 16-bit values share. They run only on a GPU, and have
//
//   void Launch(Context&, cuda::KernelChain&) const
#pragma once

#include "operators/common/internal.h"
#include "operators/low_precision/half_kernels.h"
#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

template <class Op>
struct GpuOnly : Op {
  using Op::Op;

  template <class T>
  void Compute(Context& ctx) const {
    if constexpr (kOnGpu) {
      cuda::KernelChain chain(ctx.device());
      this->Launch(ctx, chain);
    } else {
      Fail("it runs only on a GPU");
    }
  }
};

}  // namespace LODFLOW_TARGET

/// Null if the input is absent.
inline const uint16_t* ReadHalves(Context& ctx, InputSlot slot) {
  return ctx.Has(slot) ? reinterpret_cast<const uint16_t*>(ctx.ReadBytes(slot)) : nullptr;
}
inline uint16_t* WriteHalves(Context& ctx, OutputSlot slot) {
  return reinterpret_cast<uint16_t*>(ctx.WriteBytes(slot));
}

/// All axes but the last count as rows.
inline int64_t RowsOf(const Dims& dims) { return dims.Product(0, dims.rank() - 1); }

/// Memory for outputs of `size` floats each, one after another. Null if none is wanted.
inline float* WriteJoined(Context& ctx, std::span<const OutputSlot> slots, int64_t size) {
  if (std::ranges::none_of(slots, [&](OutputSlot slot) { return ctx.Wants(slot); })) return nullptr;
  Tensor all(DataType::kFloat32, {std::ssize(slots), size});
  std::byte* const memory = all.Allocate(ctx.device().allocator());
  for (int k = 0; k < std::ssize(slots); ++k) ctx.Share(all.Slice(k, k + 1), slots[k]);
  return reinterpret_cast<float*>(memory);
}

}  // namespace lodflow

#define LODFLOW_HALF_OPERATOR(name, Op, gradient, doc)         \
  LODFLOW_INTERNAL_OPERATOR(name, GpuOnly<Op>, gradient, doc); \
  LODFLOW_INTERNAL_KERNELS(name, GpuOnly<Op>, float16, bfloat16, float)

#define LODFLOW_HALF_DIFFERENTIABLE(name, Op, GradientOp, doc) \
  LODFLOW_HALF_OPERATOR(name, Op, PlainGradient, doc);         \
  LODFLOW_HALF_OPERATOR(name##_grad, GradientOp, NotDifferentiable, "The gradient of " #name ".")
