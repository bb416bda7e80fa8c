// Operators that pass a variable on as a view.
#include "framework/analysis/inference.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

void Pass(Context& ctx, InputSlot from, OutputSlot to) {
  if (ctx.Wants(to)) *ctx.Find(to) = ctx.Has(from) ? *ctx.Find(from) : Variable();
}

int Selected(Context& ctx, InputSlot mask, int choices) {
  const auto choice = ctx.HostValue<int64_t>(mask);
  LODFLOW_CHECK(choice >= 0 && choice < choices, "{} is {}, but there are {} choices",
                ctx.Name(mask), choice, choices);
  return static_cast<int>(choice);
}

struct Assign : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A tensor or an array.", kOptional | kSparse | kMayBeScalar);
  OutputSlot out =
      Output("Out", "The same value. Without X, it stays as it is.", x.size == 0 ? kUpdated : 0U);

  std::vector<InputSlot> Copies() const override { return {x}; }
  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}); }

  void InferShape(Context& ctx) const override {
    if (ctx.Has(x)) Pass(ctx, x, out);
  }
};
LODFLOW_OPERATOR(assign, Assign, IdentityGradient, "Copies a variable, with its LoD.");
LODFLOW_OPERATOR(rnn_memory_helper, Assign, PlainGradient, "The identity.");

struct Check : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  InputSlot condition = Input("Cond", "One bool.", kHostValue);
  OutputSlot out = Output("Out", "X.");
  std::string message = RequiredAttr<std::string>("message", "The error if Cond is false.");

  void InferShape(Context& ctx) const override {
    ctx.ExpectType(condition, DataType::kBool);
    ctx.ExpectScalar(condition);
    LODFLOW_CHECK(ctx.building() || ctx.HostValue<bool>(condition), "{}", message);
    Pass(ctx, x, out);
  }
};
LODFLOW_OPERATOR(check, Check, IdentityGradient, "Passes a tensor on, if a condition holds.");

struct Unset : Operator {
  using Operator::Operator;
  OutputSlot out = Output("Out", "The variable.");

  void InferShape(Context& /*ctx*/) const override {}
};
LODFLOW_OPERATOR(unset, Unset, NoGradient, "Empties a variable. An unset gradient is zero.");

struct SelectInput : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The choices. Only the chosen one need be set.", kList | kMayBeUnset);
  InputSlot mask = Input("Mask", "One integer.", kHostValue);
  OutputSlot out = Output("Out", "X[Mask].");

  void InferShape(Context& ctx) const override {
    ctx.ExpectIndex(mask);
    for (int i = 0; i < x.size && ctx.Wants(out); ++i) {
      if (ctx.Has(x[i])) *ctx.Find(out) = EitherOf(*ctx.Find(out), *ctx.Find(x[i]));
    }
  }

  void Run(Context& ctx) const override {
    ctx.ExpectIndex(mask);
    const InputSlot chosen = x[Selected(ctx, mask, x.size)];
    const std::string& name = arguments()[chosen.first].name;
    LODFLOW_CHECK(ctx.Has(chosen) || name.empty() || ForwardName(name), "the chosen {} is not set",
                  ctx.Name(chosen));
    Pass(ctx, chosen, out);
  }
};

void SelectInputGradient(GradientMaker& g) {
  g.Add({"select_output",
         {{"X", g.OutputGradient("Out")}, {"Mask", g.Input("Mask")}},
         {{"Out", g.InputGradient("X")}}});
}
LODFLOW_OPERATOR(select_input, SelectInput, SelectInputGradient, "Picks one of several variables.");

struct SelectOutput : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A tensor or an array.", kUnsetIsZero);
  InputSlot mask = Input("Mask", "One integer.", kHostValue);
  OutputSlot out = Output("Out", "Out[Mask] becomes X, and the others stay.", kList | kUpdated);

  void InferShape(Context& ctx) const override {
    ctx.ExpectIndex(mask);
    for (int i = 0; i < out.size && ctx.Has(x); ++i) {
      if (ctx.Wants(out[i])) *ctx.Find(out[i]) = EitherOf(*ctx.Find(out[i]), *ctx.Find(x));
    }
  }

  void Run(Context& ctx) const override {
    ctx.ExpectIndex(mask);
    Pass(ctx, x, out[Selected(ctx, mask, out.size)]);
  }
};

// The chosen output's gradient goes to X, and none of it to the value that X replaced.
void SelectOutputGradient(GradientMaker& g) {
  const Slot mask = {"Mask", g.Input("Mask")};
  const std::string dx = g.InputGradient("X")[0];
  g.Add({"select_input", {{"X", g.OutputGradient("Out")}, mask}, {{"Out", {dx}}}});
  g.Add(CompleteGradientOp(dx, g.Input("X")[0], dx));
  g.Add({"select_output",
         {{"X", {std::string(kEmptyName)}}, mask},
         {{"Out", g.OutputGradient("Out")}}});
}
LODFLOW_OPERATOR(select_output, SelectOutput, SelectOutputGradient,
                 "Sends a variable to one of several.");

}  // namespace
}  // namespace lodflow
