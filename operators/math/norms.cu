// Operators built on the Euclidean length.
#include "framework/registry.h"
#include "operators/common/axis_loops.h"
#include "operators/common/kept_lod.h"
#include "operators/common/simd_kernel.h"
#include "operators/common/team_sums.h"
#include "operators/nn/softmax.h"
#include "platform/cpu/norms.h"

namespace lodflow {
namespace {

// One value on the device: the length of x, from the lengths of its parts.
template <class T>
double* NormOf(Context& ctx, const T* x, int64_t count) {
  constexpr int64_t kPart = 2048;
  const int64_t parts = std::max<int64_t>((count + kPart - 1) / kPart, 1);
  auto* norms = ctx.Scratch<double>(parts);
  ForEachRow(
      ctx.device(), parts, kPart, LODFLOW_LAMBDA(int64_t part, Team team) {
        const T* values = x + part * kPart;
        const double norm = TeamNorm(team, Min(kPart, count - part * kPart), T(0),
                                     [&](int64_t j) { return values[j]; });
        if (team.lane == 0) norms[part] = norm;
      });
  return parts == 1 ? norms : NormOf<double>(ctx, norms, parts);
}

struct ClipByNorm : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "X × max_norm / max(‖X‖, max_norm), with X's LoD.");
  double max_norm = RequiredAttr<double>("max_norm", "The greatest length of the result.");

  bool KeepsZeroRows() const override { return true; }

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(max_norm > 0, "max_norm is {}; it must be positive", max_norm);
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t count = ctx.Input<Tensor>(x).numel();
    const double limit = max_norm;
    const T* in = ctx.Read<T>(x);
    T* y = ctx.Write<T>(out);
    double* factor = NormOf(ctx, in, count);
    ForEach(
        ctx.device(), 1, LODFLOW_LAMBDA(int64_t) { *factor = limit / Max(*factor, limit); });
    ForEach(
        ctx.device(), count, LODFLOW_LAMBDA(int64_t i) { y[i] = static_cast<T>(in[i] * *factor); });
  }
};
LODFLOW_OPERATOR(clip_by_norm, ClipByNorm, NotDifferentiable,
                 "Shortens a gradient, taken as one vector, if it is too long.");
LODFLOW_KERNELS(clip_by_norm, ClipByNorm, float, double);

struct SquaredNorm : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "A scalar.");

  void InferShape(Context& ctx) const override { ctx.SetShape(out, ctx.TypeOf(x), {1}); }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t count = ctx.Input<Tensor>(x).numel();
    const T* in = ctx.Read<T>(x);
    T* squares = ctx.Scratch<T>(count);
    ForEach(
        ctx.device(), count, LODFLOW_LAMBDA(int64_t i) { squares[i] = in[i] * in[i]; });
    ctx.device().SumAxis(kTypeOf<T>, squares, {1, count, 1}, 1, ctx.Write<T>(out));
  }
};

struct SquaredNormGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), {1});
    ctx.ShareShape(x, din);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const T* in = ctx.Read<T>(x);
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.Write<T>(din);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(),
        LODFLOW_LAMBDA(int64_t i) { dx[i] = MultiplyNoNan(*dy, 2 * in[i]); });
  }
};

LODFLOW_DIFFERENTIABLE(squared_l2_norm, SquaredNorm, SquaredNormGrad, "The sum of all squares.");

struct NormalizeBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  int axis = RequiredAttr<int>("axis", "The axis along which the vectors lie.");

  AxisSplit Lines(Context& ctx) const { return ctx.DimsOf(x).Around(ctx.DimsOf(x).Axis(axis)); }
  Dims NormDims(Context& ctx) const { return ctx.DimsOf(x).With(ctx.DimsOf(x).Axis(axis), 1); }
};

struct Normalize : NormalizeBase {
  explicit Normalize(const OpDesc* desc) : NormalizeBase(desc), lod(desc) {}
  OutputSlot out = Output("Out", "X / Norm, with X's LoD.");
  OutputSlot norm = Output(
      "Norm", "√(Σ x² + ε), with X's LoD unless `axis` is 0. It passes on no gradient.", kOptional);
  double epsilon = Attr("epsilon", 1e-10, "ε.");
  KeptLoD lod;

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(ctx.DimsOf(x).Axis(axis) != 0);
  }

  void InferShape(Context& ctx) const override {
    ctx.ShareDim(x, out);
    ctx.SetShape(norm, ctx.TypeOf(x), NormDims(ctx));
    lod.Share(ctx, x, out);
    if (ctx.DimsOf(x).Axis(axis) != 0) lod.Share(ctx, x, norm);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = Lines(ctx);
    const T eps = epsilon;
    const T* in = ctx.Read<T>(x);
    T* y = ctx.Write<T>(out);
    T* norms = ctx.Write<T>(norm);
    if constexpr (kHasSimd<T>)
      return simd::Normalize(ctx.device().threads, lines, in, eps, y, norms);
    ForEachRow(
        ctx.device(), lines.outer * lines.inner, lines.count * 2,
        LODFLOW_LAMBDA(int64_t row, Team team) {
          const Line line(lines, row, team);
          const auto length = static_cast<T>(
              TeamNorm(team, line.count, eps, [&](int64_t j) { return in[line[j]]; }));
          line.ForEach([&](int64_t i) { y[i] = in[i] / length; });
          if (team.lane == 0 && norms != nullptr) norms[row] = length;
        });
  }
};

// With y = x / norm: dx = (dy - y Σ dy y) / norm
struct NormalizeGrad : NormalizeBase {
  using NormalizeBase::NormalizeBase;
  InputSlot norm = Input("Norm", "From the forward operator.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(norm, ctx.TypeOf(x), NormDims(ctx));
    ctx.ExpectSameShape(dout, x);
    ctx.ShareShape(x, din);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = Lines(ctx);
    const T* in = ctx.Read<T>(x);
    const T* norms = ctx.Read<T>(norm);
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.Write<T>(din);
    if constexpr (kHasSimd<T>)
      return simd::NormalizeGrad(ctx.device().threads, lines, in, norms, dy, dx);
    ForEachRow(
        ctx.device(), lines.outer * lines.inner, lines.count * 2,
        LODFLOW_LAMBDA(int64_t row, Team team) {
          const Line line(lines, row, team);
          const T inverse = 1 / norms[row];
          const T along =
              line.Sum<T>([&](int64_t i) { return MultiplyNoNan(dy[i], in[i] * inverse); });
          line.ForEach([&](int64_t i) {
            dx[i] = MultiplyNoNan(dy[i] - MultiplyNoNan(along, in[i] * inverse), inverse);
          });
        });
  }
};

LODFLOW_DIFFERENTIABLE(norm, Normalize, NormalizeGrad, "Scales vectors to length 1: l2_normalize.");

struct CosineBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Rows.");
  InputSlot y = Input("Y", "As many rows of the same shape, or one for all.");

  int64_t Rows(Context& ctx) const { return ctx.DimsOf(x)[0]; }
  int64_t Width(Context& ctx) const { return ctx.DimsOf(x).With(0, 1).Product(); }
  bool YIsShared(Context& ctx) const { return ctx.DimsOf(y)[0] == 1; }

  void CheckY(Context& ctx) const {
    ctx.ExpectAligned(y, x);
    ctx.ExpectShape(y, ctx.TypeOf(x), ctx.DimsOf(x).With(0, YIsShared(ctx) ? 1 : Rows(ctx)));
  }
};

struct CosineSimilarity : CosineBase {
  using CosineBase::CosineBase;
  OutputSlot out = Output("Out", "[rows, 1], with X's LoD. A row of zeros gives 0.");
  OutputSlot x_norm = Output("XNorm", "The lengths of X's rows, for the gradient.", kOptional);
  OutputSlot y_norm = Output("YNorm", "The same for Y.", kOptional);

  Independence Independent(Context& ctx) const override {
    return RowWise({x, y}).If(!YIsShared(ctx));
  }

  void InferShape(Context& ctx) const override {
    CheckY(ctx);
    ctx.ShareShape(x, out, {Rows(ctx), 1});
    ctx.SetShape(x_norm, ctx.TypeOf(x), {Rows(ctx), 1});
    ctx.SetShape(y_norm, ctx.TypeOf(x), {ctx.DimsOf(y)[0], 1});
  }

  template <class T>
  const T* Lengths(Context& ctx, InputSlot of, OutputSlot slot) const {
    const int64_t rows = ctx.DimsOf(of)[0];
    const int64_t width = Width(ctx);
    const T* all = ctx.Read<T>(of);
    T* lengths = ctx.WriteOrScratch<T>(slot, rows);
    ForEachRow(
        ctx.device(), rows, width, LODFLOW_LAMBDA(int64_t row, Team team) {
          const T* v = all + row * width;
          const auto length =
              static_cast<T>(TeamNorm(team, width, T(0), [&](int64_t j) { return v[j]; }));
          // Values too small to have a reciprocal count as zeros.
          const bool zeros = length < std::numeric_limits<T>::min();
          if (team.lane == 0) lengths[row] = zeros ? T(1e-4) : length;  // As in Fluid.
        });
    return lengths;
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t width = Width(ctx);
    const bool shared = YIsShared(ctx);
    const T* a = ctx.Read<T>(x);
    const T* b = ctx.Read<T>(y);
    const T* a_lengths = Lengths<T>(ctx, x, x_norm);
    const T* b_lengths = Lengths<T>(ctx, y, y_norm);
    T* cosines = ctx.Write<T>(out);
    ForEachRow(
        ctx.device(), Rows(ctx), width, LODFLOW_LAMBDA(int64_t row, Team team) {
          const int64_t other = shared ? 0 : row;
          const T per_a = 1 / a_lengths[row];
          const T per_b = 1 / b_lengths[other];
          const T cosine = TeamSum<T>(team, width, [&](int64_t j) {
            return (a[row * width + j] * per_a) * (b[other * width + j] * per_b);
          });
          if (team.lane == 0) cosines[row] = cosine;
        });
  }
};

// With the unit vectors u = x / ‖x‖ and v = y / ‖y‖: dx = dz (v - z u) / ‖x‖, and dy likewise.
struct CosineGrad : CosineBase {
  using CosineBase::CosineBase;
  InputSlot out = Input("Out", "The forward result.");
  InputSlot x_norm = Input("XNorm", "From the forward operator.");
  InputSlot y_norm = Input("YNorm", "From the forward operator.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dy = Output("Y@GRAD", "The gradient of Y.", kOptional);

  void InferShape(Context& ctx) const override {
    CheckY(ctx);
    for (const InputSlot slot : {out, x_norm, dout}) {
      ctx.ExpectShape(slot, ctx.TypeOf(x), {Rows(ctx), 1});
    }
    ctx.ExpectShape(y_norm, ctx.TypeOf(x), {ctx.DimsOf(y)[0], 1});
    ctx.ShareShape(x, dx);
    ctx.ShareShape(y, dy);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t rows = Rows(ctx);
    const int64_t width = Width(ctx);
    const bool shared = YIsShared(ctx);
    const bool summed = shared && ctx.Wants(dy);
    const T* a = ctx.Read<T>(x);
    const T* b = ctx.Read<T>(y);
    const T* a_lengths = ctx.Read<T>(x_norm);
    const T* b_lengths = ctx.Read<T>(y_norm);
    const T* z = ctx.Read<T>(out);
    const T* dz = ctx.Read<T>(dout);
    T* da = ctx.Write<T>(dx);
    T* db = summed ? ctx.Scratch<T>(rows * width) : ctx.Write<T>(dy);
    ForEachRow(
        ctx.device(), rows, width * 4, LODFLOW_LAMBDA(int64_t row, Team team) {
          const int64_t other = shared ? 0 : row;
          const T per_a = 1 / a_lengths[row];
          const T per_b = 1 / b_lengths[other];
          for (int64_t j = team.lane; j < width; j += Team::kSize) {
            const T u = a[row * width + j] * per_a;
            const T v = b[other * width + j] * per_b;
            if (da != nullptr)
              da[row * width + j] = MultiplyNoNan(dz[row], (v - z[row] * u) * per_a);
            if (db != nullptr)
              db[row * width + j] = MultiplyNoNan(dz[row], (u - z[row] * v) * per_b);
          }
        });
    if (summed) SumAround(ctx, db, {rows, width, 1}, 1, ctx.Write<T>(dy));
  }
};

LODFLOW_DIFFERENTIABLE(cos_sim, CosineSimilarity, CosineGrad,
                       "The cosine between each pair of rows.");

}  // namespace
}  // namespace lodflow
