#include "operators/nn/softmax.h"

#include "framework/registry.h"
#include "operators/common/simd_kernel.h"
#include "platform/cpu/softmax.h"

namespace lodflow {
namespace {

struct SoftmaxOp : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Scores.");
  OutputSlot out = Output("Out", "The result, with X's shape and LoD.");
  int axis = Attr("axis", -1, "The axis along which they add up to 1.");

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(ctx.DimsOf(x).Axis(axis) != 0);
  }

  // The parts that softmax and log_softmax share.
  struct Terms {
    std::string shifted, powers, total;
  };
  Terms AddTerms(Decomposer& d) const {
    const OpDesc::Attributes along = {{"dim", std::vector{axis}}, {"keep_dim", true}};
    // Taking out the maximum avoids overflow. The result does not depend on it, nor the gradient.
    const std::string largest = d.StopGradient(d.Apply("reduce_max", {d.Input(x)}, along));
    const std::string shifted = d.Apply("elementwise_sub", {d.Input(x), largest});
    const std::string powers = d.Apply("exp", {shifted});
    return {shifted, powers, d.Apply("reduce_sum", {powers}, along)};
  }

  void Decompose(Context& /*ctx*/, Decomposer& d) const override {
    const Terms terms = AddTerms(d);
    d.SetOutput(out, d.Apply("elementwise_div", {terms.powers, terms.total}));
  }

  void InferShape(Context& ctx) const override {
    ctx.DimsOf(x).Axis(axis);
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = ctx.DimsOf(x).Around(ctx.DimsOf(x).Axis(axis));
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    if constexpr (kHasSimd<T>) return simd::Softmax(ctx.device().threads, lines, in, result);
    ForEachRow(
        ctx.device(), lines.outer * lines.inner, lines.count * 4,
        LODFLOW_LAMBDA(int64_t row, Team team) { Softmax(Line(lines, row, team), in, result); });
  }
};

// dx = y (dy - Σ dy y)
struct SoftmaxGrad : Operator {
  using Operator::Operator;
  InputSlot out = Input("Out", "The forward result.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);
  int axis = Attr("axis", -1, "As in the forward operator.");

  void InferShape(Context& ctx) const override {
    ctx.ExpectSameShape(dout, out);
    ctx.ShareShape(out, din);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = ctx.DimsOf(out).Around(ctx.DimsOf(out).Axis(axis));
    const T* y = ctx.Read<T>(out);
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.Write<T>(din);
    if constexpr (kHasSimd<T>) return simd::SoftmaxGrad(ctx.device().threads, lines, y, dy, dx);
    ForEachRow(
        ctx.device(), lines.outer * lines.inner, lines.count * 2,
        LODFLOW_LAMBDA(int64_t row, Team team) {
          const Line line(lines, row, team);
          const T dot = line.Sum<T>([&](int64_t i) { return Weighted(y[i], dy[i]); });
          line.ForEach([&](int64_t i) { dx[i] = Weighted(y[i], dy[i] - dot); });
        });
  }
};

LODFLOW_DIFFERENTIABLE(softmax, SoftmaxOp, SoftmaxGrad,
                       "exp(x), scaled to add up to 1 along an axis.");

struct LogSoftmax : SoftmaxOp {
  using SoftmaxOp::SoftmaxOp;

  void Decompose(Context& /*ctx*/, Decomposer& d) const override {
    const Terms terms = AddTerms(d);
    d.SetOutput(out, d.Apply("elementwise_sub", {terms.shifted, d.Apply("log", {terms.total})}));
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = ctx.DimsOf(x).Around(ctx.DimsOf(x).Axis(axis));
    const T* in = ctx.Read<T>(x);
    T* y = ctx.Write<T>(out);
    if constexpr (kHasSimd<T>) return simd::LogSoftmax(ctx.device().threads, lines, in, y);
    ForEachRow(
        ctx.device(), lines.outer * lines.inner, lines.count * 4,
        LODFLOW_LAMBDA(int64_t row, Team team) {
          const Line line(lines, row, team);
          const Normalizer<T> normalizer = Softmax(line, in, y);
          // Beside a lone maximum's 1, small terms would be lost.
          const auto smaller = [&](int64_t i) { return in[i] < normalizer.max ? y[i] : T(0); };
          const T log_sum = normalizer.sum < T(1.5) ? Log1p(line.Sum<T>(smaller) * normalizer.sum)
                                                    : Log(normalizer.sum);
          line.ForEach([&](int64_t i) { y[i] = in[i] - normalizer.max - log_sum; });
        });
  }
};

// dx = dy - exp(y) Σ dy
struct LogSoftmaxGrad : SoftmaxGrad {
  using SoftmaxGrad::SoftmaxGrad;

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = ctx.DimsOf(out).Around(ctx.DimsOf(out).Axis(axis));
    const T* y = ctx.Read<T>(out);
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.Write<T>(din);
    if constexpr (kHasSimd<T>) return simd::LogSoftmaxGrad(ctx.device().threads, lines, y, dy, dx);
    ForEachRow(
        ctx.device(), lines.outer * lines.inner, lines.count * 8,
        LODFLOW_LAMBDA(int64_t row, Team team) {
          const Line line(lines, row, team);
          const T sum = line.Sum<T>([&](int64_t i) { return dy[i]; });
          line.ForEach([&](int64_t i) { dx[i] = dy[i] - Weighted(Exp(y[i]), sum); });
        });
  }
};

LODFLOW_DIFFERENTIABLE(log_softmax, LogSoftmax, LogSoftmaxGrad,
                       "The logarithm of softmax, which stays finite for any scores.");

}  // namespace
}  // namespace lodflow
