// A sum over the steps of a loop, by pairwise summation, whose rounding error grows only with the
// logarithm of their number. Entry k of the array is unset or the sum of 2ᵏ terms, and a new term
// is carried upwards as in a binary counter. That is one addition for each term, on average.
#include <utility>

#include "operators/common/gradient_values.h"
#include "operators/common/internal.h"

namespace lodflow {
namespace {

struct AddTerm : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "This step's term.", kUnsetIsZero);
  OutputSlot partial = Output("Partial", "The array of partial sums.", kUpdated);

  void InferShape(Context& ctx) const override { ctx.Output<TensorArray>(partial); }
  void Run(Context& ctx) const override {
    if (!ctx.Has(x)) return;
    auto& sums = *ctx.Output<TensorArray>(partial);
    LoDTensor carry = ctx.Input<LoDTensor>(x);
    int64_t k = 0;
    for (; sums.Has(k); ++k) {
      Accumulate(ctx, sums.entries[k], carry);
      carry = std::exchange(sums.entries[k], LoDTensor());
    }
    sums.Grow(k) = std::move(carry);
  }
};
LODFLOW_INTERNAL_OPERATOR(add_term, AddTerm, NotDifferentiable, "Adds a term to a pairwise sum.");

struct FinishSum : Operator {
  using Operator::Operator;
  InputSlot partial = Input("Partial", "The array of partial sums.", kMayBeUnset);
  OutputSlot out = Output("Out", "Their sum. Unset if there was no term.");

  void InferShape(Context& /*ctx*/) const override {}
  void Run(Context& ctx) const override {
    if (!ctx.Has(partial)) return;
    LoDTensor total;
    for (const LoDTensor& sum : ctx.Input<TensorArray>(partial).entries) {
      if (sum.has_memory()) Accumulate(ctx, total, sum);
    }
    if (total.has_memory()) ctx.Find(out)->Set(std::move(total));
  }
};
LODFLOW_INTERNAL_OPERATOR(finish_sum, FinishSum, NotDifferentiable, "Ends a pairwise sum.");

}  // namespace
}  // namespace lodflow
