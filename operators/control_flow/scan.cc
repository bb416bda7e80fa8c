// The operators of compiler/loops/ that need no kernel.
#include "framework/analysis/inference.h"
#include "operators/common/internal.h"
#include "operators/control_flow/steps.h"

namespace lodflow {
namespace {

// This and Yield exist only between passes; see compiler/loops/scan.h.
struct Scan : Operator {
  using Operator::Operator;
  InputSlot table = Input("RankTable", "The sequences.");
  InputSlot like = Input("Like", "What the table was made from.");
  InputSlot x = Input("X", "Each step takes an element of each sequence.", kList | kOptional);
  InputSlot fixed = Input("Static", "Each step takes the same item.", kList | kOptional);
  InputSlot initial = Input("Initial", "The first value of each state.", kList | kOptional);
  OutputSlot out = Output("Out", "Each step gives an element.", kList | kOptional);
  Names x_names = Attr("x", Names(), "The step's variables for X.");
  Names static_names = Attr("static", Names(), "For Static.");
  Names old_names = Attr("old", Names(), "For the states before a step.");
  std::string counter = Attr("counter", std::string(), "For the number of the step.");
  bool reverse = Attr("reverse", false, "Whether sequences run from their last row.");

  void InferShape(Context& ctx) const override {
    for (int i = 0; i < out.size; ++i)
      ctx.Find(out[i])->Set(AbstractValue(*ctx.Declaration(out[i])).Get<LoDTensor>());
  }
};
LODFLOW_INTERNAL_OPERATOR(scan, Scan, NotDifferentiable,
                          "A loop along the sequences of a rank table.");

struct Yield : Operator {
  using Operator::Operator;
  InputSlot next = Input("Next", "The states after this step.", kList | kOptional);
  InputSlot output = Input("Output", "This step's element of each output.", kList | kOptional);

  void InferShape(Context& /*ctx*/) const override {}
};
LODFLOW_INTERNAL_OPERATOR(yield, Yield, NotDifferentiable, "Ends the step of a scan.");

struct AsSteps : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Rows with no LoD, or with Like's last level.");
  InputSlot like = Input("Like", "A batch of sequences.", kShapeOnly);
  OutputSlot out = Output("Out", "A view of X with Like's LoD.");

  void InferShape(Context& ctx) const override {
    const LoD& lod = ctx.LoDOf(like);
    ExpectSteps(ctx, x, lod);
    ctx.Find(out)->Set(LoDTensor(lod, ctx.Input<Tensor>(x)));
  }
};

void AsStepsGradient(GradientMaker& g) {
  g.Add(CompleteGradientOp(g.OutputGradient("Out")[0], g.Input("X")[0], g.InputGradient("X")[0]));
}
LODFLOW_INTERNAL_OPERATOR(as_steps, AsSteps, AsStepsGradient,
                          "Gives rows the LoD of a loop's sequences.");

}  // namespace
}  // namespace lodflow
