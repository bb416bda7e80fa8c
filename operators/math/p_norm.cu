// y = (Σ |x|^p)^(1/p)
#include <cmath>

#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/common/simd_kernel.h"
#include "platform/cpu/norms.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct NormBase : Operator {
  explicit NormBase(const OpDesc* desc) : Operator(desc) {
    LODFLOW_CHECK(order > 0 && std::isfinite(order), "porder is {}; it must be positive and finite",
                  order);
  }
  InputSlot x = Input("X", "Any tensor.");
  double order = Attr("porder", 2.0, "p, which is positive and finite.");
  int axis = Attr("axis", -1, "The axis to reduce.");
  bool keep = Attr("keepdim", false, "Whether it stays, with size 1.");
  bool whole = Attr("asvector", false, "Whether to reduce every axis.");

  AxisSet Axes(const Dims& dims) const {
    return whole ? AxisSet().set() : AxisSet().set(dims.Axis(axis));
  }
  AxisSplit Lines(const Dims& dims) const {
    return whole ? AxisSplit{1, dims.Product(), 1} : dims.Around(dims.Axis(axis));
  }
  Dims OutDims(const Dims& dims) const { return Reduced(dims, Axes(dims), keep); }
};

struct Norm : NormBase {
  using NormBase::NormBase;
  OutputSlot out = Output("Out", "The norms. They keep X's LoD unless axis 0 is reduced.");

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(x), OutDims(ctx.DimsOf(x)));
    if (!Axes(ctx.DimsOf(x))[0]) ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = Lines(ctx.DimsOf(x));
    const int64_t count = ctx.DimsOf(x).Product();
    const T p = order;
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    if constexpr (kHasSimd<T>) return simd::PNorm(ctx.device().threads, lines, in, p, result);
    T* powers = ctx.Scratch<T>(count);
    ForEach(
        ctx.device(), count, LODFLOW_LAMBDA(int64_t i) {
          powers[i] = p == 2 ? in[i] * in[i] : std::pow(std::abs(in[i]), p);
        });
    ctx.device().SumAxis(kTypeOf<T>, powers, lines, 1, result);
    ForEach(
        ctx.device(), lines.outer * lines.inner,
        LODFLOW_LAMBDA(int64_t i) { result[i] = std::pow(result[i], 1 / p); });
  }
};

// dx = dy × sign(x) × (|x| / y)^(p - 1)
struct NormGrad : NormBase {
  using NormBase::NormBase;
  InputSlot out = Input("Out", "The forward result.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X, which is 0 where X is.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(out, ctx.TypeOf(x), OutDims(ctx.DimsOf(x)));
    ctx.ExpectSameShape(dout, out);
    ctx.ShareShape(x, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = Lines(ctx.DimsOf(x));
    const T p = order;
    const T* in = ctx.Read<T>(x);
    const T* y = ctx.Read<T>(out);
    const T* dy = ctx.Read<T>(dout);
    T* result = ctx.Write<T>(dx);
    if constexpr (kHasSimd<T>)
      return simd::PNormGrad(ctx.device().threads, lines, in, p, y, dy, result);
    ForEach(
        ctx.device(), ctx.DimsOf(x).Product(), LODFLOW_LAMBDA(int64_t i) {
          const int64_t line = i / (lines.count * lines.inner) * lines.inner + i % lines.inner;
          const T slope =
              y[line] == 0 || in[i] == 0 ? T(0) : std::pow(std::abs(in[i]) / y[line], p - 1);
          result[i] = MultiplyNoNan(dy[line], in[i] < 0 ? -slope : slope);
        });
  }
};

LODFLOW_DIFFERENTIABLE(p_norm, Norm, NormGrad, "(Σ |x|^p)^(1/p) along an axis.");

}  // namespace
}  // namespace lodflow
