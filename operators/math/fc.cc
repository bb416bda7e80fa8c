#include "operators/common/internal.h"
#include "operators/common/pair_member.h"

namespace lodflow {
namespace {

struct FullyConnected : PairMember {
  using PairMember::PairMember;
  InputSlot input = Input("Input", "The rows.");
  InputSlot w = Input("W", "The weights, [columns, width].");
  InputSlot bias = Input("Bias", "[width] or [1, width].", kOptional);
  OutputSlot out = Output("Out", "Input's leading axes and then the width, with Input's LoD.");
  int axes = Attr("in_num_col_dims", 1, "How many leading axes of Input are flattened into rows.");
  Activation activation = static_cast<Activation>(
      Choice("activation_type", {"", "sigmoid", "tanh", "relu"}, "What is applied last."));
  bool padded = Attr("padding_weights", false, "Must be false.");

  Independence Independent(Context& /*ctx*/) const { return RowWise({input}); }

  void InferShape(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(input);
    LODFLOW_CHECK(!padded, "padding_weights true is not supported");
    LODFLOW_CHECK(axes > 0 && axes < dims.rank(), "in_num_col_dims {} must split the shape in two",
                  axes);
    ctx.ExpectShape(w, ctx.TypeOf(input), {dims.Product(axes, dims.rank()), kUnknown});
    const int64_t width = ctx.DimsOf(w)[1];
    if (ctx.Has(bias)) {
      ctx.ExpectShape(bias, ctx.TypeOf(input),
                      ctx.DimsOf(bias).rank() == 2 ? Dims{1, width} : Dims{width});
    }
    Dims result(std::span(dims.begin(), axes));
    result.push_back(width);
    ctx.ShareShape(input, out, result);
  }

  void Compute(Context& ctx) const {
    const auto& weights = ctx.Input<Tensor>(w);
    Product gemm = {ctx.TypeOf(input),    ctx.DimsOf(input).Product(0, axes),
                    weights.dims()[1],    weights.dims()[0],
                    ctx.ReadBytes(input), false,
                    weights.raw_data(),   false,
                    ctx.WriteBytes(out),  &weights.buffer()};
    if (ctx.Has(bias)) gemm.bias = ctx.ReadBytes(bias);
    gemm.activation = activation;
    ctx.device().Multiply(gemm);
  }
};

// The gradients of the three operators that it stands for.
void FullyConnectedGradient(GradientMaker& g) {
  const OpDesc forward = {g.type(), {}, {}, g.attrs()};
  const Attribute* axes = forward.FindAttr("in_num_col_dims");
  const Attribute* activation = forward.FindAttr("activation_type");
  Names dsum = g.OutputGradient("Out");
  if (activation != nullptr && !activation->As<std::string>().empty()) {
    const Names dout = std::exchange(dsum, {dsum[0] + "@SUM"});
    g.Add({activation->As<std::string>() + "_grad",
           {{"Out", g.Output("Out")}, {"Out@GRAD", dout}},
           {{"X@GRAD", dsum}}});
  }
  g.Add({"elementwise_add_grad",
         {{"Y", g.Input("Bias")}, {"Out@GRAD", dsum}},
         {{"Y@GRAD", g.InputGradient("Bias")}}});
  g.Add({"mul_grad",
         {{"X", g.Input("Input")}, {"Y", g.Input("W")}, {"Out@GRAD", dsum}},
         {{"X@GRAD", g.InputGradient("Input")}, {"Y@GRAD", g.InputGradient("W")}},
         {{"x_num_col_dims", axes != nullptr ? *axes : Attribute(1)}}});
}

LODFLOW_OPERATOR(fc, SingleGemm<FullyConnected>, FullyConnectedGradient,
                 "Input · W + Bias and an activation, in one pass.");
LODFLOW_INTERNAL_OPERATOR(fc_pair, GemmPair<FullyConnected>, NotDifferentiable, "Two of fc.");

}  // namespace
}  // namespace lodflow
