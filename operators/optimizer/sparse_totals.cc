// A sparse gradient goes from one batch of a step to the next as two tensors, since a feed is
// dense.
#include "operators/common/internal.h"

namespace lodflow {
namespace {

struct RowIds : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A gradient, sparse or dense.", kSparse);
  OutputSlot out = Output("Out", "The ids of its stored rows; none if it is dense.");

  void InferShape(Context& ctx) const override { ctx.SetShape(out, DataType::kInt64, {kUnknown}); }

  void Run(Context& ctx) const override {
    if (ctx.Find(x)->Holds<SelectedRows>())
      return ctx.Find(out)->Set(LoDTensor(ctx.Input<SelectedRows>(x).ids));
    LoDTensor none(Tensor(DataType::kInt64, {0}));
    none.Allocate(ctx.device().allocator());
    ctx.Find(out)->Set(std::move(none));
  }
};
LODFLOW_INTERNAL_OPERATOR(row_ids, RowIds, NotDifferentiable,
                          "What get_tensor_from_selected_rows leaves out.");

struct JoinRows : Operator {
  using Operator::Operator;
  InputSlot values = Input("Values", "From get_tensor_from_selected_rows.");
  InputSlot ids = Input("Ids", "From @row_ids.");
  InputSlot table = Input("Table", "What the gradient is of.", kShapeOnly);
  OutputSlot out = Output("Out", "The gradient, sparse if it was.");

  void InferShape(Context& ctx) const override { ctx.ShareShape(table, out); }

  void Run(Context& ctx) const override {
    const auto& rows = ctx.Input<LoDTensor>(values);
    if (ctx.DimsOf(ids)[0] != rows.dims()[0]) return ctx.Find(out)->Set(rows);
    ctx.Find(out)->Set(SelectedRows{ctx.Input<Tensor>(ids), rows, ctx.DimsOf(table)[0]});
  }
};
LODFLOW_INTERNAL_OPERATOR(join_rows, JoinRows, NotDifferentiable, "Puts those two together again.");

}  // namespace
}  // namespace lodflow
