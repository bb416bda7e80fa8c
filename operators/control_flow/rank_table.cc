// The rank table, and the operators that keep a memory in step with it.
#include "framework/registry.h"
#include "operators/common/row_copies.h"

namespace lodflow {
namespace {

struct LoDRankTable : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A batch of sequences.", kShapeOnly);
  OutputSlot out = Output("Out", "The rank table.");
  int level = Attr("level", 0, "The LoD level whose sequences are ranked.");

  void InferShape(Context& ctx) const override {
    if (ctx.Wants(out)) ctx.Find(out)->Set(RankTable(ctx.LoDOf(x), level));
  }
};
LODFLOW_OPERATOR(lod_rank_table, LoDRankTable, NoGradient,
                 "Sorts the sequences of a level by length, longest first. Ties keep their order.");

struct ShrinkRnnMemory : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "One item for each sequence, in the table's order.");
  InputSlot table = Input("RankTable", "The rank table.");
  InputSlot step = Input("I", "One integer: the step.", kHostValue);
  OutputSlot out = Output("Out", "A view of the items of the sequences that are longer than I.");

  void InferShape(Context& ctx) const override {
    ctx.Input<RankTable>(table);
    ctx.ExpectIndex(step);
    ctx.ShareShape(x, out, ctx.DimsOf(x).With(0, kUnknown));
  }

  void Run(Context& ctx) const override {
    ctx.ExpectIndex(step);
    const auto& memory = ctx.Input<LoDTensor>(x);
    const int64_t running = ctx.Input<RankTable>(table).Running(ctx.HostValue<int64_t>(step));
    LODFLOW_CHECK(running <= memory.NumItems(), "{} has {} items, but {} sequences are running",
                  ctx.Name(x), memory.NumItems(), running);
    ctx.Find(out)->Set(memory.lod().empty() ? LoDTensor(memory.Slice(0, running))
                                            : memory.SliceInLevel(0, 0, running));
  }
};
LODFLOW_OPERATOR(shrink_rnn_memory, ShrinkRnnMemory, PlainGradient,
                 "Drops the part of a memory whose sequences have ended. An item is a top-level "
                 "sequence, or a row if X has no LoD.");

template <bool kInverse>
struct ReorderByRank : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "One item for each sequence of the table.");
  InputSlot table = Input("RankTable", "The rank table.");
  OutputSlot out = Output("Out", "The same items, reordered.");

  // Visits the items of X in the order of the result.
  template <class Visit>
  void ForEachItem(Context& ctx, const Visit& visit) const {
    const auto& ranks = ctx.Input<RankTable>(table);
    if constexpr (kInverse) {
      for (const int64_t position : ranks.Positions()) visit(Range{position, position + 1});
    } else {
      for (const RankTable::Item& item : ranks.items()) visit(Range{item.index, item.index + 1});
    }
  }

  void InferShape(Context& ctx) const override {
    const auto& in = ctx.Input<LoDTensor>(x);
    const int64_t count = std::ssize(ctx.Input<RankTable>(table).items());
    LODFLOW_CHECK(ctx.building() || in.NumItems() == count,
                  "{} has {} items, but the rank table has {} sequences", ctx.Name(x),
                  in.NumItems(), count);
    ctx.ShareDim(x, out);
    if (in.lod().empty()) return;
    LoDBuilder lod(in.NumLevels());
    ForEachItem(ctx, [&](Range item) { lod.AddElements(in.lod(), 0, item); });
    ctx.SetLoD(out, lod.Build());
  }

  void Compute(Context& ctx) const {
    const auto& in = ctx.Input<LoDTensor>(x);
    std::byte* to = ctx.WriteBytes(out);
    RowCopies copies(in.row_bytes());
    ForEachItem(ctx, [&](Range item) { copies.Append(to, in.raw_data(), in.lod().Rows(0, item)); });
    copies.Run(ctx.device());
  }
};

void ReorderGradient(GradientMaker& g) {
  g.Add({"reorder_lod_tensor_by_rank_grad",
         {{"X", g.OutputGradient("Out")}, {"RankTable", g.Input("RankTable")}},
         {{"Out", g.InputGradient("X")}}});
}
LODFLOW_OPERATOR(reorder_lod_tensor_by_rank, ReorderByRank<false>, ReorderGradient,
                 "Puts items into the order of a rank table.");
LODFLOW_OPERATOR(reorder_lod_tensor_by_rank_grad, ReorderByRank<true>, NotDifferentiable,
                 "Puts items back into input order.");

}  // namespace
}  // namespace lodflow
