#include "framework/registry.h"
#include "operators/common/gradient_values.h"
#include "operators/common/paired_rows.h"

namespace lodflow {
namespace {

struct Sum : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Tensors of one shape, or arrays.", kList | kUnsetIsZero | kSparse);
  OutputSlot out = Output("Out", "The sum, with the LoD of the first term.");

  static bool IsSparse(Context& ctx, InputSlot term) {
    return ctx.Find(term)->Holds<SelectedRows>();
  }
  static LoDTensor ShapeOf(Context& ctx, InputSlot term) {
    if (!IsSparse(ctx, term)) return ctx.Input<LoDTensor>(term);
    const auto& rows = ctx.Input<SelectedRows>(term);
    return LoDTensor(Tensor(rows.values.dtype(), rows.dims()));
  }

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

  // Inference cannot tell which terms are empty, so the first that is set decides on the depth.
  bool KeepsLoD(Context& ctx, const LoDTensor& total) const {
    int i = 0;
    while (!ctx.Has(x[i])) ++i;
    return ShapeOf(ctx, x[i]).NumLevels() == total.NumLevels();
  }

  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}); }

  void InferShape(Context& ctx) const override {
    const InputSlot first = First(ctx);
    if (!ctx.Has(first) || !ctx.Wants(out)) return;
    ExpectAllAligned(ctx, {x});
    const bool arrays = ctx.Find(first)->Holds<TensorArray>();
    const LoDTensor like = arrays ? LoDTensor() : ShapeOf(ctx, first);
    if (!arrays) ctx.SetShape(out, like.dtype(), like.dims());
    if (!arrays && KeepsLoD(ctx, like)) ctx.SetLoD(out, like.lod());
    for (int i = 0; i < x.size; ++i) {
      if (!ctx.Has(x[i])) continue;
      if (arrays) {
        const LoDTensor& prototype = ctx.Input<TensorArray>(x[i]).prototype;
        if (prototype.dims().rank() > 0) ctx.Output<TensorArray>(out)->prototype = prototype;
      } else if (IsSparse(ctx, x[i])) {
        const LoDTensor term = ShapeOf(ctx, x[i]);
        LODFLOW_CHECK(term.dtype() == like.dtype() && term.dims() == like.dims(),
                      "cannot add {} to {}", Describe(term), Describe(like));
      } else if (ctx.Input<Tensor>(x[i]).numel() != 0) {
        ctx.ExpectShape(x[i], like.dtype(), like.dims());
      }
    }
  }

  void Compute(Context& ctx) const {
    const InputSlot first = First(ctx);
    if (!ctx.Has(first)) return;
    const bool arrays = ctx.Find(first)->Holds<TensorArray>();
    std::optional<SelectedRows> sparse;
    for (int i = 0; i < x.size; ++i) {
      if (!ctx.Has(x[i])) continue;
      if (arrays) {
        AddEntries(ctx, ctx.Input<TensorArray>(x[i]), *ctx.Output<TensorArray>(out));
      } else if (IsSparse(ctx, x[i])) {
        const auto& term = ctx.Input<SelectedRows>(x[i]);
        sparse = sparse ? SelectedRows::Sum(ctx.device(), *sparse, term) : term;
      } else {
        Accumulate(ctx, *ctx.Output<LoDTensor>(out), ctx.Input<LoDTensor>(x[i]));
      }
    }
    if (arrays) return;
    LoDTensor& total = *ctx.Output<LoDTensor>(out);
    if (total.NumLevels() > 0 && !KeepsLoD(ctx, total)) total.set_lod({});
    if (!sparse) return;
    total.has_memory() ? Accumulate(ctx, total, LoDTensor(sparse->ToDense(ctx.device())))
                       : ctx.Find(out)->Set(*sparse);
  }

  static void AddEntries(Context& ctx, const TensorArray& terms, TensorArray& totals) {
    for (int64_t t = terms.size() - 1; t >= 0; --t) {
      if (terms.Has(t)) Accumulate(ctx, totals.Grow(t), terms.entries[t]);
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
    "and unset gradients are skipped. The sum is sparse if all its terms are.");

}  // namespace
}  // namespace lodflow
