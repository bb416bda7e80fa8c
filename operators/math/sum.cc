#include "framework/registry.h"
#include "operators/gradient_values.h"

namespace lodflow {
namespace {

struct Sum : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Tensors of one shape, or arrays.", kList | kUnsetIsZero);
  OutputSlot out = Output("Out", "The sum, with the LoD of the first term.");

  // The term that gives the result its shape: the first with any elements, or else the first.
  InputSlot First(Context& ctx) const {
    InputSlot first;
    for (int i = 0; i < x.size; ++i) {
      if (!ctx.Has(x[i])) continue;
      if (!ctx.Find(x[i])->Holds<Tensor>() || ctx.Input<Tensor>(x[i]).numel() != 0) return x[i];
      if (first.size == 0) first = x[i];
    }
    return first;
  }

  void InferShape(Context& ctx) const override {
    const InputSlot first = First(ctx);
    if (!ctx.Has(first)) return;
    const bool arrays = ctx.Find(first)->Holds<TensorArray>();
    if (!arrays) ctx.ShareShape(first, out);
    for (int i = 0; i < x.size && ctx.Wants(out); ++i) {
      if (!ctx.Has(x[i])) continue;
      if (arrays) {
        const LoDTensor& prototype = ctx.Input<TensorArray>(x[i]).prototype;
        if (prototype.dims().rank() > 0) ctx.Output<TensorArray>(out)->prototype = prototype;
      } else if (ctx.Input<Tensor>(x[i]).numel() != 0) {
        ctx.ExpectSameShape(x[i], first);
      }
    }
  }

  void Compute(Context& ctx) const {
    const InputSlot first = First(ctx);
    if (!ctx.Has(first)) return;
    const bool arrays = ctx.Find(first)->Holds<TensorArray>();
    for (int i = 0; i < x.size; ++i) {
      if (!ctx.Has(x[i])) continue;
      if (!arrays) {
        Accumulate(ctx, *ctx.Output<LoDTensor>(out), ctx.Input<LoDTensor>(x[i]));
        continue;
      }
      const auto& terms = ctx.Input<TensorArray>(x[i]);
      TensorArray& totals = *ctx.Output<TensorArray>(out);
      for (int64_t t = terms.size() - 1; t >= 0; --t) {
        if (terms.Has(t)) Accumulate(ctx, totals.Grow(t), terms.entries[t]);
      }
    }
  }
};

// Each term's gradient is a view of the result's, with the term's own LoD.
void SumGradient(GradientMaker& g) {
  const Names gradients = g.InputGradient("X");
  for (size_t i = 0; i < gradients.size(); ++i) {
    g.Add(CompleteGradientOp(g.OutputGradient("Out")[0], g.Input("X")[i], gradients[i]));
  }
}

LODFLOW_OPERATOR(
    sum, Sum, SumGradient,
    "Adds tensors, or arrays entry by entry. Terms with no elements, unwritten entries "
    "and unset gradients are skipped.");

}  // namespace
}  // namespace lodflow
