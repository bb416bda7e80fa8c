// No step sees what a static input holds for an empty sequence, which may be 0 / 0 or a bad id. So
// work that leaves a loop runs between these two operators, each of which is the other's gradient.
#include "operators/common/internal.h"
#include "operators/common/row_copies.h"

namespace lodflow {
namespace {

template <bool kInverse>
struct RunningRows : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Rows.");
  InputSlot table = Input("RankTable", "The sequences.");
  InputSlot like =
      Input("Like", "An item for each sequence; else each has one row.", kOptional | kShapeOnly);
  OutputSlot out = Output("Out", "A view of X, if no sequence is empty.");

  LoD ItemsOf(Context& ctx) const {
    return ctx.Has(like) ? ctx.Input<LoDTensor>(like).lod() : LoD();
  }

  // Visits the rows of the sequences that are not empty, in input order.
  template <class Visit>
  void ForEachRunning(Context& ctx, const Visit& visit) const {
    const auto& ranks = ctx.Input<RankTable>(table);
    const std::span<const int64_t> offsets = ranks.lod()[ranks.level()];
    const LoD items = ItemsOf(ctx);
    for (int64_t i = 0; i + 1 < std::ssize(offsets); ++i) {
      if (offsets[i + 1] > offsets[i]) visit(items.Rows(0, {i, i + 1}));
    }
  }

  int64_t CountRows(Context& ctx) const {
    const int64_t sequences = std::ssize(ctx.Input<RankTable>(table).items());
    if (kInverse) return ItemsOf(ctx).Rows(0, {0, sequences}).end;
    const int64_t items = ctx.Has(like) ? ctx.Input<LoDTensor>(like).NumItems() : ctx.DimsOf(x)[0];
    LODFLOW_CHECK(items == sequences, "{} has {} items, but the rank table has {} sequences",
                  ctx.Name(x), items, sequences);
    int64_t count = 0;
    ForEachRunning(ctx, [&](Range rows) { count += rows.size(); });
    return count;
  }

  void InferShape(Context& ctx) const override {
    const int64_t rows = ctx.building() ? kUnknown : CountRows(ctx);
    ctx.SetShape(out, ctx.TypeOf(x), ctx.DimsOf(x).With(0, rows));
    if (kInverse) ctx.SetLoD(out, ItemsOf(ctx));
  }

  void Compute(Context& ctx) const {
    const auto& in = ctx.Input<Tensor>(x);
    if (ctx.Output<Tensor>(out)->dims() == in.dims()) return ctx.Share(in, out);
    std::byte* to = kInverse ? ctx.WriteZeroBytes(out) : ctx.WriteBytes(out);
    RowCopies copies(in.row_bytes());
    int64_t count = 0;
    ForEachRunning(ctx, [&](Range among_all) {
      const Range among_running = {count, count + among_all.size()};
      copies.Add(to, (kInverse ? among_all : among_running).begin, in.raw_data(),
                 kInverse ? among_running : among_all);
      count = among_running.end;
    });
    copies.Run(ctx.device());
  }
};

void InverseGradient(GradientMaker& g) {
  g.Add({g.type() == "@all_rows" ? "@running_rows" : "@all_rows",
         {{"X", g.OutputGradient("Out")},
          {"RankTable", g.Input("RankTable")},
          {"Like", g.Input("Like")}},
         {{"Out", g.InputGradient("X")}}});
}

LODFLOW_INTERNAL_OPERATOR(running_rows, RunningRows<false>, InverseGradient,
                          "Drops the rows of empty sequences, and the LoD.");
LODFLOW_INTERNAL_OPERATOR(all_rows, RunningRows<true>, InverseGradient,
                          "Puts them back as zeros, with Like's LoD.");

}  // namespace
}  // namespace lodflow
