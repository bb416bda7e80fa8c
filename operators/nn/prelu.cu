#include "framework/registry.h"
#include "operators/common/axis_loops.h"
#include "platform/expression.h"

namespace lodflow {
namespace {

struct PreluBase : Operator {
  enum Mode { kAll, kChannel, kElement };

  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  InputSlot alpha = Input("Alpha", "The slopes below 0.");
  int mode = Choice("mode", {"all", "channel", "element"},
                    "One slope, one for each channel, or one for each element of a row.");
  bool channels_last = Choice("data_format", {"NCHW", "NHWC"}, "NHWC has the channels last.") == 1;

  // X around the axis that has a slope for each index.
  AxisSplit Slopes(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    if (mode == kAll) return {1, 1, dims.Product()};
    if (mode == kElement) return {dims[0], dims.Product(1, dims.rank()), 1};
    return dims.Around(dims.Axis(channels_last ? -1 : 1));
  }

  void CheckAlpha(Context& ctx) const {
    ctx.ExpectType(alpha, ctx.TypeOf(x));
    const int64_t count = ctx.Input<Tensor>(alpha).numel();
    LODFLOW_CHECK(MayEqual(count, Slopes(ctx).count), "Alpha has {} slopes, but this mode needs {}",
                  count, Slopes(ctx).count);
  }
};

struct Prelu : PreluBase {
  using PreluBase::PreluBase;
  OutputSlot out = Output("Out", "The result, with X's shape and LoD.");

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(mode == kAll || ctx.DimsOf(x).rank() > 1);
  }

  void InferShape(Context& ctx) const override {
    CheckAlpha(ctx);
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const T* in = ctx.Read<T>(x);
    const T* slope = ctx.Read<T>(alpha);
    T* y = ctx.Write<T>(out);
    ForEachAlong(
        ctx.device(), Slopes(ctx),
        LODFLOW_LAMBDA(int64_t i, int64_t j) { y[i] = in[i] * (in[i] > 0 ? 1 : slope[j]); });
  }
};

struct PreluGrad : PreluBase {
  using PreluBase::PreluBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dalpha = Output("Alpha@GRAD", "The gradient of Alpha.", kOptional);

  void InferShape(Context& ctx) const override {
    CheckAlpha(ctx);
    ctx.ExpectSameShape(dout, x);
    ctx.ShareShape(x, din);
    ctx.ShareShape(alpha, dalpha);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const T* in = ctx.Read<T>(x);
    const T* slope = ctx.Read<T>(alpha);
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.Write<T>(din);
    T* terms = ctx.Wants(dalpha) ? ctx.Scratch<T>(ctx.Input<Tensor>(x).numel()) : nullptr;
    ForEachAlong(
        ctx.device(), Slopes(ctx), LODFLOW_LAMBDA(int64_t i, int64_t j) {
          if (dx != nullptr) dx[i] = dy[i] * (in[i] > 0 ? 1 : slope[j]);
          if (terms != nullptr) terms[i] = MultiplyNoNan(dy[i], in[i] > 0 ? T(0) : in[i]);
        });
    if (ctx.Wants(dalpha)) SumAround(ctx, terms, Slopes(ctx), 1, ctx.Write<T>(dalpha));
  }
};

LODFLOW_DIFFERENTIABLE(prelu, Prelu, PreluGrad, "x above 0, else a learned slope times x.");

}  // namespace
}  // namespace lodflow
