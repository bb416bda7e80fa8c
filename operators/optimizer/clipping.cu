// Clipping by the norm of all gradients. It works in float64, since the gradients that need it most
// have squares beyond float32.
#include "operators/common/internal.h"
#include "operators/optimizer/optimizer.h"
#include "platform/grouped_launch.h"

namespace lodflow {
namespace {

struct SumOfSquares : Operator {
  static constexpr int64_t kChunk = kOnGpu ? 512 : 4096;

  using Operator::Operator;
  InputSlot x = Input("X", "Floating tensors.", kList);
  OutputSlot out = Output("Out", "A float64 scalar.");

  void InferShape(Context& ctx) const override { ctx.SetShape(out, DataType::kFloat64, {1}); }

  static int64_t ChunksOf(const Tensor& values) { return (values.numel() + kChunk - 1) / kChunk; }

  // The tensors may differ in their types.
  template <class First>
  void Compute(Context& ctx) const {
    const auto tensors = ctx.MultiInput<Tensor>(x);
    int64_t chunks = 0;
    for (const Tensor* values : tensors) chunks += ChunksOf(*values);
    double* const sums = ctx.Scratch<double>(chunks);
    GroupedLaunch(ctx.device(), [&] {
      double* next = sums;
      for (const Tensor* values : tensors) {
        VisitAmong<float, double>(values->dtype(),
                                  [&]<class T>(T) { SumChunks<T>(ctx.device(), *values, next); });
        next += ChunksOf(*values);
      }
    });
    ctx.device().SumAxis(DataType::kFloat64, sums, {1, chunks, 1}, 1, ctx.Write<double>(out));
  }

  template <class T>
  static void SumChunks(DeviceContext& device, const Tensor& values, double* sums) {
    constexpr int kLanes = kOnGpu ? 1 : 8;  // Independent sums, which the CPU vectorises.
    const T* in = values.data<T>();
    const int64_t count = values.numel();
    GroupedForEachRow(
        device, ChunksOf(values), kChunk, LODFLOW_LAMBDA(int64_t chunk, Team team) {
          const int64_t end = Min(count, (chunk + 1) * kChunk);
          double lanes[kLanes] = {};
          int64_t i = chunk * kChunk + team.lane;
          for (; i + kLanes <= end; i += kLanes * Team::kSize) {
            for (int k = 0; k < kLanes; ++k) lanes[k] += double{in[i + k]} * in[i + k];
          }
          double sum = 0;
          for (; i < end; ++i) sum += double{in[i]} * in[i];
          for (const double lane : lanes) sum += lane;
          sum = team.Sum(sum);
          if (team.lane == 0) sums[chunk] = sum;
        });
  }
};
LODFLOW_INTERNAL_OPERATOR(sum_of_squares, SumOfSquares, NotDifferentiable, "Σ x².");
LODFLOW_INTERNAL_KERNELS(sum_of_squares, SumOfSquares, float, double);

struct ClippingFactor : Operator {
  using Operator::Operator;
  InputSlot squares = Input("X", "The square of the norm, a float64 scalar.");
  OutputSlot out = Output("Out", "NaN if the norm is not finite, so that the step is refused.");
  double limit = RequiredAttr<double>("limit", "The longest norm that is left alone.");

  void InferShape(Context& ctx) const override { ctx.ShareShape(squares, out); }

  template <class T>
  void Compute(Context& ctx) const {
    const T* in = ctx.Read<T>(squares);
    T* factor = ctx.Write<T>(out);
    const T longest = limit;
    ForEach(
        ctx.device(), 1, LODFLOW_LAMBDA(int64_t) {
          const T norm = Sqrt(*in);
          *factor = norm <= longest ? 1 : norm < HUGE_VAL ? longest / norm : NAN;
        });
  }
};
LODFLOW_INTERNAL_OPERATOR(clipping_factor, ClippingFactor, NotDifferentiable,
                          "min(1, limit / norm).");
LODFLOW_INTERNAL_KERNELS(clipping_factor, ClippingFactor, double);

struct ScaleGradient : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A gradient.");
  InputSlot factor = Input("Factor", "A float64 scalar.");
  OutputSlot out = Output("Out", "Their product.");

  bool KeepsZeroRows() const override { return true; }
  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out); }

  template <class T>
  void Compute(Context& ctx) const {
    const T* in = ctx.Read<T>(x);
    if (ctx.MayOverwrite(x)) ctx.Share(ctx.Input<Tensor>(x), out);
    T* result = ctx.Write<T>(out);
    const Scalar<double> scale(ctx, factor);
    GroupedForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(),
        LODFLOW_LAMBDA(int64_t i) { result[i] = static_cast<T>(in[i] * *scale); });
  }
};
LODFLOW_INTERNAL_OPERATOR(scale_gradient, ScaleGradient, NotDifferentiable, "x × factor.");
LODFLOW_INTERNAL_KERNELS(scale_gradient, ScaleGradient, float, double);

}  // namespace
}  // namespace lodflow
