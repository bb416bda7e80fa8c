// The operators with which Fluid takes the norm of a sparse gradient.
#include "framework/registry.h"

namespace lodflow {
namespace {

template <bool kOnlyValues>
struct FromSelectedRows : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A gradient, sparse or dense.", kSparse);
  OutputSlot out =
      Output("Out", kOnlyValues ? "Its stored rows, some of which may be zeros." : "X.");

  void InferShape(Context& ctx) const override {
    ctx.ShareShape(x, out, kOnlyValues ? ctx.DimsOf(x).With(0, kUnknown) : ctx.DimsOf(x));
  }

  void Run(Context& ctx) const override {
    *ctx.Find(out) = *ctx.Find(x);
    if (kOnlyValues && ctx.Find(x)->Holds<SelectedRows>()) {
      ctx.Find(out)->Set(ctx.Input<SelectedRows>(x).values);
    }
  }
};

LODFLOW_OPERATOR(merge_selected_rows, FromSelectedRows<false>, NotDifferentiable,
                 "The identity, since a sparse gradient never holds a row twice.");
LODFLOW_OPERATOR(get_tensor_from_selected_rows, FromSelectedRows<true>, NotDifferentiable,
                 "The values of a sparse gradient, without their row numbers.");

}  // namespace
}  // namespace lodflow
