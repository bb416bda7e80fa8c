// Operators that show what a kernel can rely on. The operator table has their cases.
#include "framework/registry.h"
#include "platform/device_context_pool.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct ReadOffsets : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Sequences.");
  OutputSlot out = Output("Out", "The offsets of one level.");
  int level = Attr("level", 0, "The level.");

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, DataType::kInt64, {ctx.AtRunTime(std::ssize(ctx.LoDOf(x)[level]))});
  }

  template <class T>
  void Compute(Context& ctx) const {
    LODFLOW_CHECK(ctx.place().is_host() != kOnGpu, "this kernel is for the other device");
    const int64_t* offsets = ctx.LoDOf(x).OffsetsOn(ctx.device(), level);
    LODFLOW_CHECK(offsets == ctx.LoDOf(x).OffsetsOn(ctx.device(), level), "uploaded twice");
    LODFLOW_CHECK(kOnGpu != (offsets == ctx.LoDOf(x)[level].data()), "in the wrong memory");
    int64_t* result = ctx.Write<int64_t>(out);
    ForEach(
        ctx.device(), ctx.Output<Tensor>(out)->numel(),
        LODFLOW_LAMBDA(int64_t i) { result[i] = offsets[i]; });
  }
};
LODFLOW_OPERATOR(probe_offsets, ReadOffsets, NoGradient, "Reads a LoD through a raw pointer.");
LODFLOW_KERNELS(probe_offsets, ReadOffsets, float, double);

// Its kernel knows nothing of LoD.
struct Negate : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "-X.");

  void InferShape(Context& ctx) const override {
    ctx.ShareDim(x, out);
    ctx.CopyLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    LODFLOW_CHECK(&DeviceContextPool::Get(ctx.place()) == &ctx.device(), "on another stream");
    const T* in = ctx.Input<Tensor>(x).data<T>();
    T* result = ctx.Output<Tensor>(out)->mutable_data<T>(ctx.place());
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(),
        LODFLOW_LAMBDA(int64_t i) { result[i] = -in[i]; });
  }
};

void NegateGradient(GradientMaker& g) {
  g.Add({"probe_negate", {{"X", g.OutputGradient("Out")}}, {{"Out", g.InputGradient("X")}}});
}
LODFLOW_OPERATOR(probe_negate, Negate, NegateGradient, "-X.");
LODFLOW_KERNELS(probe_negate, Negate, float, double);

}  // namespace
}  // namespace lodflow
