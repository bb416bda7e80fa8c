// A plug-in for the tests. Most of its operators have the names of built-in ones that the passes
// match or emit, and do something else.
#include "operators/math/unary.h"
#include "platform/for_each.h"

namespace {
using namespace lodflow;

struct Doubling {
  LODFLOW_FORMULA Y(T x) const { return T(2) * x; }
  LODFLOW_FORMULA Dx(T /*x*/, T /*y*/, T dy) const { return T(2) * dy; }
};
LODFLOW_ACTIVATION(all_gather, Doubling, "2x.");
LODFLOW_ACTIVATION(all_reduce, Doubling, "2x.");
LODFLOW_ACTIVATION(assign, Doubling, "2x.");
LODFLOW_ACTIVATION(clip, Doubling, "2x.");
LODFLOW_ACTIVATION(complete_gradient, Doubling, "2x.");
LODFLOW_ACTIVATION(concat, Doubling, "2x.");
LODFLOW_ACTIVATION(dropout, Doubling, "2x.");
LODFLOW_ACTIVATION(elementwise_div, Doubling, "2x.");
LODFLOW_ACTIVATION(elementwise_mul, Doubling, "2x.");
LODFLOW_ACTIVATION(expand, Doubling, "2x.");
LODFLOW_ACTIVATION(fc, Doubling, "2x.");
LODFLOW_ACTIVATION(fill_any_like, Doubling, "2x.");
LODFLOW_ACTIVATION(pad, Doubling, "2x.");
LODFLOW_ACTIVATION(reduce_mean, Doubling, "2x.");
LODFLOW_ACTIVATION(reduce_sum, Doubling, "2x.");
LODFLOW_ACTIVATION(reshape, Doubling, "2x.");
LODFLOW_ACTIVATION(scale, Doubling, "2x.");
LODFLOW_ACTIVATION(sequence_expand_as, Doubling, "2x.");
LODFLOW_ACTIVATION(slice, Doubling, "2x.");
LODFLOW_ACTIVATION(split, Doubling, "2x.");
LODFLOW_ACTIVATION(square, Doubling, "2x.");
LODFLOW_ACTIVATION(sum, Doubling, "2x.");
LODFLOW_ACTIVATION(transpose, Doubling, "2x.");
LODFLOW_ACTIVATION(unset, Doubling, "2x.");

// Doubles its input. Its decomposition may have one of the mistakes that an author can make.
struct Twice : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A matrix.");
  OutputSlot out = Output("Out", "2X.");
  enum Slip { kNone, kItself, kAttribute, kShape };
  int slip = Attr("slip", 0, "A Slip.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}); }
  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out); }
  void Decompose(Context& /*ctx*/, Decomposer& d) const override {
    std::string y = d.Apply("scale", {d.Input(x)}, {{slip == kAttribute ? "scael" : "scale", 2.0}});
    if (slip == kItself) y = d.Apply("twice", {y}, {{"slip", slip}});
    if (slip == kShape) y = d.Apply("reduce_sum", {y}, {{"dim", 1}, {"keep_dim", true}});
    d.SetOutput(out, y);
  }
  void Compute(Context& ctx) const {
    ctx.device().Add(ctx.TypeOf(x), ctx.ReadBytes(x), ctx.ReadBytes(x), ctx.WriteBytes(out),
                     ctx.Input<Tensor>(x).numel());
  }
};

void TwiceGradient(GradientMaker& g) {
  g.Add({"twice", {{"X", g.OutputGradient("Out")}}, {{"Out", g.InputGradient("X")}}});
}
LODFLOW_OPERATOR(twice, Twice, TwiceGradient, "2x.");
LODFLOW_OPERATOR(twice_as_constant, Twice, NoGradient, "2x, through which no gradient flows.");

// The passes know nothing of this one but what it states.
struct Mirror : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A matrix.");
  OutputSlot out = Output("Out", "X with its columns in reverse order.");
  bool row_wise = Attr("row_wise", true, "Whether it states that it is row-wise.");
  bool effects = Attr("effects", false, "Whether it states that it has side effects.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}).If(row_wise); }
  std::optional<bool> HasSideEffects() const override {
    return effects ? std::optional(true) : std::nullopt;
  }

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(x, ctx.TypeOf(x), {kUnknown, kUnknown});
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t width = ctx.DimsOf(x)[1];
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(),
        LODFLOW_LAMBDA(int64_t i) { result[i] = in[i + width - 1 - 2 * (i % width)]; });
  }
};

void MirrorGradient(GradientMaker& g) {
  g.Add({"mirror", {{"X", g.OutputGradient("Out")}}, {{"Out", g.InputGradient("X")}}});
}
LODFLOW_OPERATOR(mirror, Mirror, MirrorGradient, "Reverses each row.");
LODFLOW_KERNELS(mirror, Mirror, float, double);

}  // namespace
