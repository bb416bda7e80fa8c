// The operators that run a sub-block, and their gradients.
#include "framework/registry.h"

namespace lodflow {
namespace {

constexpr unsigned kSummaryList = kSummary | kList | kOptional;

struct BlockOperator : Operator {
  using Operator::Operator;
  int block = RequiredAttr<int>("sub_block", "The block to run.");
};

void ExpectCondition(Context& ctx, InputSlot condition) {
  ctx.ExpectType(condition, DataType::kBool);
  ctx.ExpectScalar(condition);
}

struct While : BlockOperator {
  using BlockOperator::BlockOperator;
  InputSlot x = Input("X", "The outer variables that the block reads.", kSummaryList);
  InputSlot condition = Input("Condition", "One bool, which the block updates.", kHostValue);
  OutputSlot out = Output("Out", "The outer variables that the block writes.", kSummaryList);
  OutputSlot steps = Output("StepScopes", "What the gradient needs.", kSteps | kOptional);

  void InferShape(Context& ctx) const override {
    ExpectCondition(ctx, condition);
    ctx.Output<StepScopes>(steps);
  }

  void Run(Context& ctx) const override {
    ExpectCondition(ctx, condition);
    StepScopes recorded;
    while (ctx.HostValue<bool>(condition)) {
      LODFLOW_CHECK(ctx.BlockWrites(condition),
                    "the loop would never end: block {} does not write {}", block,
                    ctx.Name(condition));
      ctx.RunBlock(recorded);
    }
    ctx.Find(steps)->Set(std::move(recorded));
  }
};

struct ConditionalBlock : BlockOperator {
  using BlockOperator::BlockOperator;
  bool scalar = Attr("is_scalar_condition", false,
                     "If true, Cond decides. If false, the block runs when no Input is empty.");
  InputSlot condition = Input("Cond", "One bool.",
                              scalar ? kHostValue : kList | kOptional | kShapeOnly | kMayBeUnset);
  InputSlot inputs = Input("Input", "The outer variables that the block reads.",
                           scalar ? kSummaryList : kList | kOptional | kShapeOnly);
  OutputSlot out = Output("Out", "The outer variables that the block writes.", kSummaryList);
  OutputSlot steps = Output("Scope", "What the gradient needs.", kSteps | kOptional);

  void InferShape(Context& ctx) const override {
    if (scalar) ExpectCondition(ctx, condition);
    ctx.Output<StepScopes>(steps);
  }

  void Run(Context& ctx) const override {
    if (scalar) ExpectCondition(ctx, condition);
    bool run = !scalar || ctx.HostValue<bool>(condition);
    for (int i = 0; i < inputs.size; ++i) {
      run &= !ctx.Find(inputs[i])->Holds<Tensor>() || ctx.Input<Tensor>(inputs[i]).numel() > 0;
    }
    StepScopes recorded;
    if (run) ctx.RunBlock(recorded);
    ctx.Find(steps)->Set(std::move(recorded));
  }
};

// The gradient block adds to the outer gradients itself. Fluid's instead lists what to bind and
// merge around each step; compiler/fluid/fluid_gradients.h turns that form into this one.
template <bool kLoop>
struct BlockGrad : BlockOperator {
  using BlockOperator::BlockOperator;
  InputSlot steps = Input(kLoop ? "StepScopes" : "Scope", "From the forward operator.", kSteps);
  InputSlot x = Input(kLoop ? "X" : "Input", "As in the forward operator.", kSummaryList);
  InputSlot dout = Input("Out@GRAD", "The gradients that the block reads.", kSummaryList);
  OutputSlot dx = Output(kLoop ? "X@GRAD" : "Input@GRAD", "Their gradients.", kSummaryList);
  OutputSlot dcond = kLoop ? OutputSlot() : Output("Cond@GRAD", "Not written.", kSummaryList);
  InputSlot out = Input("Out", "As in the forward operator.", kSummaryList);
  InputSlot cond = Input(kLoop ? "Condition" : "Cond", "Not read.", kSummaryList);

  void InferShape(Context& ctx) const override { ctx.Input<StepScopes>(steps); }
  void Run(Context& ctx) const override {
    StepScopes recorded = std::exchange(*ctx.Find(steps)->template GetMutable<StepScopes>(), {});
    ctx.ReplayBlock(recorded);
  }
};

void BlockGradient(GradientMaker& g) {
  const std::string steps = g.type() == "while" ? "StepScopes" : "Scope";
  g.Add({g.type() + "_grad", {{steps, g.Output(steps)}}, {}, {{"sub_block", g.BlockGradient()}}});
}

LODFLOW_OPERATOR(while, While, BlockGradient,
                 "Runs a block as long as Condition is true. The block's own variables start unset "
                 "in every step, and what it writes to outer ones lasts.");
LODFLOW_OPERATOR(while_grad, BlockGrad<true>, NotDifferentiable,
                 "Runs the gradient block once for each step of a while, last first.");
LODFLOW_OPERATOR(conditional_block, ConditionalBlock, BlockGradient,
                 "Runs a block once or not at all. If not, Out stays as it is.");
LODFLOW_OPERATOR(conditional_block_grad, BlockGrad<false>, NotDifferentiable,
                 "Runs the gradient block if the conditional_block ran.");

}  // namespace
}  // namespace lodflow
