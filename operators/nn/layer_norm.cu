#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/common/axis_loops.h"
#include "operators/common/simd_kernel.h"
#include "operators/common/team_sums.h"
#include "platform/cpu/norms.h"
#include "platform/expression.h"

namespace lodflow {
namespace {

// 1 / √(variance + ε). This fits in T even if the variance does not.
template <class T>
LODFLOW_DEVICE T FactorOf(Team team, const T* row, int64_t width, T mean, T variance, T epsilon) {
  if (variance <= std::numeric_limits<T>::max()) return 1 / Sqrt(variance + epsilon);
  const double norm = TeamNorm(team, width, T(0), [&](int64_t j) { return row[j] - mean; });
  return static_cast<T>(Sqrt(static_cast<double>(width)) / norm);
}

struct LayerNormBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  InputSlot scale = Input("Scale", "A factor for each column.", kOptional);
  double epsilon = Attr("epsilon", 1e-5, "ε.");
  int begin = Attr("begin_norm_axis", 1, "The axes from this one on are flattened into columns.");

  int64_t Rows(Context& ctx) const { return ctx.DimsOf(x).Product(0, ctx.DimsOf(x).Axis(begin)); }
  int64_t Width(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    return dims.Product(dims.Axis(begin), dims.rank());
  }

  void ExpectPerColumn(Context& ctx, InputSlot slot) const {
    if (ctx.Has(slot)) ctx.ExpectShape(slot, ctx.TypeOf(x), {Width(ctx)});
  }
};

struct LayerNorm : LayerNormBase {
  using LayerNormBase::LayerNormBase;
  InputSlot bias = Input("Bias", "An offset for each column.", kOptional);
  OutputSlot y = Output("Y", "The result, with X's shape and LoD.");
  OutputSlot mean = Output("Mean", "The mean of each row. It passes on no gradient.", kOptional);
  OutputSlot variance = Output("Variance", "Likewise, the mean squared deviation.", kOptional);

  // The statistics may have several rows for each of X's.
  Independence Independent(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    const bool more_rows =
        dims.Product(1, dims.Axis(begin)) != 1 && (ctx.Wants(mean) || ctx.Wants(variance));
    return (more_rows ? SequenceWise({x}) : RowWise({x})).If(dims.Axis(begin) != 0);
  }

  // This is the corrected two-pass algorithm. A second mean takes out what the first lost by
  // rounding, which is all that a constant row has left. The gradient needs only the second.
  void Decompose(Context& ctx, Decomposer& d) const override {
    const Dims& dims = ctx.DimsOf(x);
    const std::vector<int64_t> columns(dims.begin() + dims.Axis(begin), dims.end());
    if (std::ranges::count(columns, kUnknown) > 1) return;  // Scale could not be reshaped to them.
    const OpDesc::Attributes along = {{"dim", ListOf(dims, AxisSet().set() << dims.Axis(begin))},
                                      {"keep_dim", true}};
    const std::string first_mean = d.StopGradient(d.Apply("reduce_mean", {d.Input(x)}, along));
    const std::string deviation = d.Apply("elementwise_sub", {d.Input(x), first_mean});
    const std::string spread = d.Apply("reduce_mean", {d.Apply("square", {deviation})}, along);
    const std::string factor =
        d.Apply("rsqrt", {d.Apply("elementwise_add", {spread, d.Scalar(ctx.TypeOf(x), epsilon)})});
    const std::string second_mean = d.Apply("reduce_mean", {deviation}, along);
    const std::string lost = d.Apply("elementwise_mul", {second_mean, factor});
    std::string result =
        d.Apply("elementwise_sub", {d.Apply("elementwise_mul", {deviation, factor}), lost});

    const auto reshaped = [&](const std::string& value, const std::vector<int64_t>& shape) {
      return d.Apply("reshape", {value}, {{"shape", shape}});
    };
    const auto per_column = [&](InputSlot slot) {
      return columns.size() == 1 ? d.Input(slot) : reshaped(d.Input(slot), columns);
    };
    if (ctx.Has(scale)) result = d.Apply("elementwise_mul", {result, per_column(scale)});
    if (ctx.Has(bias)) result = d.Apply("elementwise_add", {result, per_column(bias)});
    d.SetOutput(y, result);
    if (ctx.Wants(mean)) d.SetOutput(mean, d.StopGradient(reshaped(first_mean, {-1})));
    if (ctx.Wants(variance)) d.SetOutput(variance, d.StopGradient(reshaped(spread, {-1})));
  }

  void InferShape(Context& ctx) const override {
    ExpectPerColumn(ctx, scale);
    ExpectPerColumn(ctx, bias);
    ctx.ShareShape(x, y);
    ctx.SetShape(mean, ctx.TypeOf(x), {Rows(ctx)});
    ctx.SetShape(variance, ctx.TypeOf(x), {Rows(ctx)});
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t width = Width(ctx);
    const T eps = epsilon;
    const T* all = ctx.Read<T>(x);
    const T* gain = ctx.ReadIfAny<T>(scale);
    const T* offset = ctx.ReadIfAny<T>(bias);
    T* out = ctx.Write<T>(y);
    T* means = ctx.Write<T>(mean);
    T* variances = ctx.Write<T>(variance);
    if constexpr (kHasSimd<T>)
      return simd::LayerNorm(ctx.device().threads, {Rows(ctx), width, all, gain, eps}, offset, out,
                             means, variances);
    ForEachRow(
        ctx.device(), Rows(ctx), width * 3, LODFLOW_LAMBDA(int64_t row, Team team) {
          const T* in = all + row * width;
          // Measured from one of the values, the mean of a constant row is exact.
          const T origin = width > 0 ? in[0] : T(0);
          const T center =
              origin + TeamSum<T>(team, width, [&](int64_t j) { return in[j] - origin; }) / width;
          const auto square = [&](int64_t j) { return (in[j] - center) * (in[j] - center); };
          const T spread = TeamSum<T>(team, width, square) / width;
          const T factor = FactorOf(team, in, width, center, spread, eps);
          for (int64_t j = team.lane; j < width; j += Team::kSize) {
            out[row * width + j] = (in[j] - center) * factor * (gain != nullptr ? gain[j] : 1) +
                                   (offset != nullptr ? offset[j] : 0);
          }
          if (team.lane == 0 && means != nullptr) means[row] = center;
          if (team.lane == 0 && variances != nullptr) variances[row] = spread;
        });
  }
};

// With n = (x - mean) factor and dn = dy scale: dx = factor (dn - mean(dn) - n mean(dn n))
struct LayerNormGrad : LayerNormBase {
  using LayerNormBase::LayerNormBase;
  InputSlot mean = Input("Mean", "From the forward operator.");
  InputSlot variance = Input("Variance", "From the forward operator.");
  InputSlot dout = Input("Y@GRAD", "The gradient of Y.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dscale = Output("Scale@GRAD", "The gradient of Scale.", kOptional);
  OutputSlot dbias = Output("Bias@GRAD", "The gradient of Bias.", kOptional);

  void InferShape(Context& ctx) const override {
    ExpectPerColumn(ctx, scale);
    ctx.ExpectShape(mean, ctx.TypeOf(x), {Rows(ctx)});
    ctx.ExpectShape(variance, ctx.TypeOf(x), {Rows(ctx)});
    ctx.ExpectSameShape(dout, x);
    ctx.ShareShape(x, din);
    ctx.SetShape(dscale, ctx.TypeOf(x), {Width(ctx)});
    ctx.SetShape(dbias, ctx.TypeOf(x), {Width(ctx)});
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t rows = Rows(ctx);
    const int64_t width = Width(ctx);
    const T eps = epsilon;
    const T* in = ctx.Read<T>(x);
    const T* gain = ctx.ReadIfAny<T>(scale);
    const T* means = ctx.Read<T>(mean);
    const T* variances = ctx.Read<T>(variance);
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.WriteOrScratch<T>(din, rows * width);
    if constexpr (kHasSimd<T>)
      return simd::LayerNormGrad(ctx.device(), {rows, width, in, gain, eps}, means, variances, dy,
                                 dx, ctx.Write<T>(dscale), ctx.Write<T>(dbias));
    T* terms = ctx.Wants(dscale) ? ctx.Scratch<T>(rows * width) : nullptr;
    ForEachRow(
        ctx.device(), rows, width * 5, LODFLOW_LAMBDA(int64_t row, Team team) {
          const int64_t first = row * width;
          const T center = means[row];
          const T factor = FactorOf(team, in + first, width, center, variances[row], eps);
          const auto n = [&](int64_t j) { return (in[first + j] - center) * factor; };
          const auto dn = [&](int64_t j) {
            return dy[first + j] * (gain != nullptr ? gain[j] : 1);
          };
          const T shift = TeamSum<T>(team, width, dn) / width;
          const T tilt =
              TeamSum<T>(team, width, [&](int64_t j) { return MultiplyNoNan(dn(j), n(j)); }) /
              width;
          for (int64_t j = team.lane; j < width; j += Team::kSize) {
            dx[first + j] = MultiplyNoNan(dn(j) - shift - MultiplyNoNan(tilt, n(j)), factor);
            if (terms != nullptr) terms[first + j] = MultiplyNoNan(dy[first + j], n(j));
          }
        });
    if (ctx.Wants(dscale)) SumAround(ctx, terms, {rows, width, 1}, 1, ctx.Write<T>(dscale));
    if (ctx.Wants(dbias)) SumAround(ctx, dy, {rows, width, 1}, 1, ctx.Write<T>(dbias));
  }
};

LODFLOW_DIFFERENTIABLE(layer_norm, LayerNorm, LayerNormGrad,
                       "(x - mean) / √(variance + ε) × Scale + Bias, for each row.");

}  // namespace
}  // namespace lodflow
