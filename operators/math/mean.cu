#include "framework/registry.h"
#include "operators/common/axes.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct Mean : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "A scalar.");

  std::optional<ReducedAxes> Reduces(Context& ctx) const override {
    return ReducedAxes{ReducedAxes::By::kMean, ListOf(ctx.DimsOf(x), AxisSet().set())};
  }

  void InferShape(Context& ctx) const override { ctx.SetShape(out, ctx.TypeOf(x), {1}); }

  void Compute(Context& ctx) const {
    const int64_t count = ctx.Input<Tensor>(x).numel();
    ctx.device().SumAxis(ctx.TypeOf(x), ctx.ReadBytes(x), {1, count, 1},
                         1 / static_cast<double>(count), ctx.WriteBytes(out));
  }
};

struct MeanGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.", kShapeOnly);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), {1});
    ctx.ShareShape(x, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t count = ctx.Input<Tensor>(x).numel();
    const T* total = ctx.Read<T>(dout);
    T* shares = ctx.Write<T>(dx);
    ForEach(
        ctx.device(), count, LODFLOW_LAMBDA(int64_t i) { shares[i] = *total / T(count); });
  }
};

LODFLOW_OPERATOR(mean, Mean, PlainGradient, "The mean of all elements; NaN if there are none.");
LODFLOW_GRADIENT(mean, MeanGrad, float, double);

}  // namespace
}  // namespace lodflow
