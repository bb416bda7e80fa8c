// A batch of sequences to an array of time steps, and back. Each is the other's gradient.
//
//   [[1, 2], [], [3, 4, 5]]   <->   [3, 1], [4, 2], [5]
#include "framework/registry.h"
#include "operators/common/row_copies.h"

namespace lodflow {
namespace {

struct LoDTensorToArray : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Sequences with the lengths of the rank table.");
  InputSlot table = Input("RankTable", "The rank table.");
  OutputSlot out = Output("Out", "Entry t has element t of each sequence that is longer than t.");

  // Visits what makes up an entry, as elements of the level below the ranked one.
  template <class Visit>
  static void ForEachElement(const RankTable& ranks, int64_t step, const Visit& visit) {
    const std::span<const int64_t> offsets = ranks.lod()[ranks.level()];
    for (const RankTable::Item& item : ranks.items().first(ranks.Running(step))) {
      visit(Range{offsets[item.index] + step, offsets[item.index] + step + 1});
    }
  }

  void InferShape(Context& ctx) const override {
    const auto& ranks = ctx.Input<RankTable>(table);
    const LoD& lod = ctx.LoDOf(x);
    const int level = ranks.level();
    LODFLOW_CHECK(level < lod.NumLevels() && std::ranges::equal(lod[level], ranks.lod()[level]),
                  "{} has the LoD {}, but the rank table was made from {}; all step inputs must "
                  "have the same LoD",
                  ctx.Name(x), lod, ranks.lod());
    auto* array = ctx.Output<TensorArray>(out);
    if (array == nullptr) return;
    const int lower = lod.NumLevels() - level - 1;
    array->prototype = {LoD::Empty(lower), Tensor(ctx.TypeOf(x), ctx.DimsOf(x).With(0, kUnknown))};
    array->entries.reserve(ranks.MaxLength());
    for (int64_t step = 0; step < ranks.MaxLength(); ++step) {
      LoDBuilder builder(lower);
      if (lower > 0)
        ForEachElement(ranks, step, [&](Range e) { builder.AddElements(lod, level + 1, e); });
      const LoD inner = builder.Build();
      const int64_t rows = lower > 0 ? inner.NumRows() : ranks.Running(step);
      array->entries.emplace_back(inner, Tensor(ctx.TypeOf(x), ctx.DimsOf(x).With(0, rows)));
    }
  }

  // The entries are slices of one tensor, in time order.
  void Compute(Context& ctx) const {
    const auto& ranks = ctx.Input<RankTable>(table);
    const auto& in = ctx.Input<LoDTensor>(x);
    Tensor by_time(in.dtype(), in.dims());
    std::byte* to = by_time.Allocate(ctx.device().allocator());
    RowCopies copies(in.row_bytes());
    int64_t next = 0;
    int64_t step = 0;
    for (LoDTensor& entry : ctx.Output<TensorArray>(out)->entries) {
      entry.ShareData(by_time.Slice(next, next + entry.dims()[0]));
      ForEachElement(ranks, step++, [&](Range element) {
        const Range rows = in.lod().Rows(ranks.level() + 1, element);
        copies.Add(to, std::exchange(next, next + rows.size()), in.raw_data(), rows);
      });
    }
    copies.Run(ctx.device());
  }
};

struct ArrayToLoDTensor : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "An entry for each step, with an item for each sequence then running.");
  InputSlot table = Input("RankTable", "The rank table.");
  OutputSlot out =
      Output("Out", "The sequences in input order: the table's levels, then the entries'.");

  // Visits (entry, item) in the order of the result.
  template <class Visit>
  static void ForEachItem(const TensorArray& array, const RankTable& ranks, const Visit& visit) {
    for (const int64_t position : ranks.Positions()) {
      for (int64_t step = 0; step < ranks.items()[position].length; ++step) {
        visit(array.entries[step], Range{position, position + 1});
      }
    }
  }

  static void CheckEntries(const TensorArray& array, const RankTable& ranks) {
    for (int64_t step = 0; step < ranks.MaxLength(); ++step) {
      const LoDTensor& entry = array.Written(step);
      const LoDTensor& first = array.entries[0];
      LODFLOW_CHECK(entry.dtype() == first.dtype() && entry.NumLevels() == first.NumLevels() &&
                        entry.dims().With(0, 0) == first.dims().With(0, 0),
                    "entry {} is {}, but entry 0 is {}", step, Describe(entry), Describe(first));
      LODFLOW_CHECK(entry.NumItems() >= ranks.Running(step),
                    "entry {} has {} items, but {} sequences are running", step, entry.NumItems(),
                    ranks.Running(step));
    }
  }

  void InferShape(Context& ctx) const override {
    const auto& array = ctx.Input<TensorArray>(x);
    const auto& ranks = ctx.Input<RankTable>(table);
    CheckEntries(array, ranks);
    const LoDTensor like =
        array.Has(0) ? array.entries[0] : (ctx.building() ? array.Prototype() : array.NoRows());
    const int upper = ranks.level() + 1;
    LoD lod = ranks.lod();
    if (like.NumLevels() > 0 || upper < lod.NumLevels()) {
      LoDBuilder builder(ranks.lod().Upper(upper), like.NumLevels());
      ForEachItem(array, ranks, [&](const LoDTensor& entry, Range item) {
        builder.AddElements(entry.lod(), 0, item);
      });
      lod = builder.Build();
    }
    ctx.SetShape(out, like.dtype(), like.dims().With(0, lod.NumRows()));
    ctx.SetLoD(out, lod);
  }

  void Compute(Context& ctx) const {
    std::byte* to = ctx.WriteBytes(out);
    RowCopies copies(ctx.Output<Tensor>(out)->row_bytes());
    ForEachItem(ctx.Input<TensorArray>(x), ctx.Input<RankTable>(table),
                [&](const LoDTensor& entry, Range item) {
                  copies.Append(to, entry.raw_data(), entry.lod().Rows(0, item));
                });
    copies.Run(ctx.device());
  }
};

// What the inverse gives is completed, since the forward operator may have ignored some entries,
// items or upper levels of its input.
void InverseGradient(GradientMaker& g) {
  const std::string dx = g.InputGradient("X")[0];
  g.Add({g.type() == "lod_tensor_to_array" ? "array_to_lod_tensor" : "lod_tensor_to_array",
         {{"X", g.OutputGradient("Out")}, {"RankTable", g.Input("RankTable")}},
         {{"Out", {dx}}}});
  g.Add(CompleteGradientOp(dx, g.Input("X")[0], dx));
}

LODFLOW_OPERATOR(lod_tensor_to_array, LoDTensorToArray, InverseGradient,
                 "Cuts sequences into time steps, in the order of a rank table. Entries keep the "
                 "LoD levels below the ranked one.");
LODFLOW_OPERATOR(array_to_lod_tensor, ArrayToLoDTensor, InverseGradient,
                 "Joins time steps into sequences: the inverse of lod_tensor_to_array.");

}  // namespace
}  // namespace lodflow
