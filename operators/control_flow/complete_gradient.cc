#include "framework/registry.h"
#include "operators/common/gradient_values.h"

namespace lodflow {
namespace {

// Three operators do this one thing, under different names for the slots.
template <bool kFluidSlots>
struct CompleteGradient : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward variable: a tensor or an array.", kShapeOnly);
  InputSlot gradient =
      Input(kFluidSlots ? "Out@GRAD" : "Gradient", "All, the first rows, or none of its gradient.",
            kOptional | kUnsetIsZero | (kFluidSlots ? 0U : kSparse));
  OutputSlot out = Output(kFluidSlots ? "X@GRAD" : "Out",
                          "The gradient in X's shape and LoD, with zeros for what was missing.");

  void InferShape(Context& ctx) const override {
    if (!ctx.Wants(out)) return;
    if (ctx.Has(gradient) && ctx.Find(gradient)->template Holds<SelectedRows>()) {
      return ctx.Find(out)->Set(ctx.Input<SelectedRows>(gradient));
    }
    if (!ctx.Find(x)->template Holds<TensorArray>()) {
      const auto* given = ctx.Has(gradient) ? &ctx.Input<LoDTensor>(gradient) : nullptr;
      return ctx.Find(out)->Set(Completed(ctx, given, ctx.Input<LoDTensor>(x)));
    }
    const auto* given = ctx.Has(gradient) ? &ctx.Input<TensorArray>(gradient) : nullptr;
    TensorArray array = ctx.Input<TensorArray>(x);
    for (int64_t t = 0; t < array.size(); ++t) {
      if (!array.Has(t)) continue;
      const LoDTensor* entry = given != nullptr && given->Has(t) ? &given->entries[t] : nullptr;
      array.entries[t] = Completed(ctx, entry, array.entries[t]);
    }
    ctx.Find(out)->Set(std::move(array));
  }
};

LODFLOW_OPERATOR(complete_gradient, CompleteGradient<false>, NotDifferentiable,
                 "Writes out the zeros that a gradient leaves unsaid.");
LODFLOW_OPERATOR(shrink_rnn_memory_grad, CompleteGradient<true>, NotDifferentiable,
                 "The gradient of shrink_rnn_memory: zeros for the sequences that were dropped.");
LODFLOW_GRADIENT(rnn_memory_helper, CompleteGradient<true>);

}  // namespace
}  // namespace lodflow
