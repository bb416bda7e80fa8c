#include "framework/registry.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct RotationBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "[T, heads × 2 P].");
  InputSlot cos = Input("Cos", "[T, P]: the cosine of each pair's angle, for all heads of a row.");
  InputSlot sin = Input("Sin", "Its sine.");

  void Check(Context& ctx) const {
    ctx.ExpectShape(x, ctx.TypeOf(x), {kUnknown, kUnknown});
    ctx.ExpectShape(cos, ctx.TypeOf(x), {ctx.DimsOf(x)[0], kUnknown});
    ctx.ExpectSameShape(sin, cos);
    for (const InputSlot angles : {cos, sin}) ctx.ExpectAligned(angles, x);
    const int64_t width = ctx.DimsOf(x)[1], pairs = ctx.DimsOf(cos)[1];
    LODFLOW_CHECK(width == kUnknown || pairs == kUnknown || (pairs > 0 && width % (2 * pairs) == 0),
                  "{} has {} columns, which do not make heads of {} pairs", ctx.Name(x), width,
                  pairs);
  }

  // `sign` is that of the angles.
  template <class T>
  void Rotate(Context& ctx, const T* in, T sign, T* out) const {
    const int64_t pairs = ctx.DimsOf(cos)[1], heads = ctx.DimsOf(x)[1] / (2 * pairs);
    const T *cosines = ctx.Read<T>(cos), *sines = ctx.Read<T>(sin);
    ForEachStrip(
        ctx.device(), ctx.DimsOf(x)[0] * heads, pairs, 4,
        LODFLOW_LAMBDA(int64_t line, int64_t first, int count) {
          const int64_t angle = line / heads * pairs + first, at = 2 * line * pairs + first;
          for (int j = 0; j < count; ++j) {
            const T a = in[at + j], b = in[at + pairs + j];
            const T c = cosines[angle + j], s = sign * sines[angle + j];
            out[at + j] = a * c - b * s;
            out[at + pairs + j] = b * c + a * s;
          }
        });
  }
};

struct Rotation : RotationBase {
  using RotationBase::RotationBase;
  OutputSlot out = Output("Out", "With X's shape and LoD.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({x, cos, sin}); }

  void Decompose(Context& ctx, Decomposer& d) const override {
    const int64_t width = ctx.DimsOf(x)[1], pairs = ctx.DimsOf(cos)[1];
    if (width == kUnknown || pairs == kUnknown) return;
    const auto reshaped = [&](const std::string& value, const std::vector<int64_t>& shape) {
      return d.Apply("reshape", {value}, {{"shape", shape}});
    };
    const Names halves =
        d.Add("split", {{"X", {reshaped(d.Input(x), {0, width / 2 / pairs, 2 * pairs})}}},
              {{"axis", 2}, {"num", 2}}, 2);
    const std::string c = reshaped(d.Input(cos), {0, 1, pairs});
    const std::string s = reshaped(d.Input(sin), {0, 1, pairs});
    const auto turned = [&](std::string_view combine, int half) {
      return d.Apply(combine, {d.Apply("elementwise_mul", {halves[half], c}),
                               d.Apply("elementwise_mul", {halves[1 - half], s})});
    };
    const Names both = {turned("elementwise_sub", 0), turned("elementwise_add", 1)};
    d.SetOutput(out, reshaped(d.Add("concat", {{"X", both}}, {{"axis", 2}})[0], {0, width}));
  }

  void InferShape(Context& ctx) const override {
    Check(ctx);
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    Rotate<T>(ctx, ctx.Read<T>(x), 1, ctx.Write<T>(out));
  }
};

struct RotationGrad : RotationBase {
  using RotationBase::RotationBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dcos = Output("Cos@GRAD", "The gradient of Cos.", kOptional);
  OutputSlot dsin = Output("Sin@GRAD", "The gradient of Sin.", kOptional);

  void InferShape(Context& ctx) const override {
    Check(ctx);
    ctx.ExpectSameShape(dout, x);
    ctx.ShareShape(x, dx);
    ctx.ShareShape(cos, dcos);
    ctx.ShareShape(sin, dsin);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const T *in = ctx.Read<T>(x), *dy = ctx.Read<T>(dout);
    if (ctx.Wants(dx)) Rotate<T>(ctx, dy, -1, ctx.Write<T>(dx));
    if (!ctx.Wants(dcos) && !ctx.Wants(dsin)) return;
    const int64_t width = ctx.DimsOf(x)[1], pairs = ctx.DimsOf(cos)[1];
    const int64_t angles = ctx.Input<Tensor>(cos).numel();
    T *along = ctx.WriteOrScratch<T>(dcos, angles), *across = ctx.WriteOrScratch<T>(dsin, angles);
    ForEach(
        ctx.device(), angles, LODFLOW_LAMBDA(int64_t i) {
          double sums[2] = {};
          for (int64_t column = i % pairs; column < width; column += 2 * pairs) {
            const int64_t a = i / pairs * width + column, b = a + pairs;
            sums[0] += dy[a] * in[a] + dy[b] * in[b];
            sums[1] += dy[b] * in[a] - dy[a] * in[b];
          }
          along[i] = static_cast<T>(sums[0]);
          across[i] = static_cast<T>(sums[1]);
        });
  }
};

LODFLOW_DIFFERENTIABLE(rotary_embedding, Rotation, RotationGrad,
                       "Rotary position embeddings: in each head, turns the pair of columns i and "
                       "i + P by angle i of its row.");

}  // namespace
}  // namespace lodflow
