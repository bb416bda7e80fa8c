// What a stream carries from chunk to chunk is a sequence of rows, which is empty until it has had
// something to keep. These operators are for states of one row. See compiler/streaming/.
#include "framework/equal_lengths.h"
#include "operators/common/internal.h"
#include "operators/common/row_copies.h"
#include "operators/sequence/layout.h"

namespace lodflow {
namespace {

Sequences OneRowAtMost(Context& ctx, InputSlot kept) {
  const Sequences states = SequencesOf(ctx.LoDOf(kept));
  LODFLOW_CHECK(LongestSequence(ctx.LoDOf(kept)) <= 1, "a stream has several rows of one state");
  return states;
}

struct FirstState : Operator {
  using Operator::Operator;
  InputSlot kept = Input("Kept", "The state of each of N streams.");
  InputSlot initial = Input("Initial", "[N, ...]; else zeros.", kOptional);
  OutputSlot out = Output("Out", "[N, ...]: each stream's kept row, or else its initial one.");

  void InferShape(Context& ctx) const override {
    const Dims dims = ctx.DimsOf(kept).With(0, ctx.AtRunTime(OneRowAtMost(ctx, kept).count));
    if (ctx.Has(initial)) ctx.ExpectShape(initial, ctx.TypeOf(kept), dims);
    ctx.SetShape(out, ctx.TypeOf(kept), dims);
  }

  void Compute(Context& ctx) const {
    const auto& rows = ctx.Input<Tensor>(kept);
    const Sequences states = SequencesOf(ctx.LoDOf(kept));
    if (rows.dims()[0] == states.count) return ctx.Share(rows, out);
    const std::byte* otherwise = ctx.Has(initial) ? ctx.ReadBytes(initial) : nullptr;
    std::byte* result = ctx.WriteBytes(out);
    RowCopies copies(rows.row_bytes());
    for (int64_t i = 0; i < states.count; ++i) {
      const int64_t row = states.Length(i) > 0 ? states.First(i) : i;
      copies.Append(result, states.Length(i) > 0 ? rows.raw_data() : otherwise, {row, row + 1});
    }
    copies.Run(ctx.device());
  }
};
LODFLOW_INTERNAL_OPERATOR(first_state, FirstState, NotDifferentiable,
                          "The state with which each stream begins a chunk.");

struct NextState : Operator {
  using Operator::Operator;
  InputSlot kept = Input("Kept", "The state of each of N streams.");
  InputSlot last = Input("Last", "[N, ...]: the state after each chunk that is not empty.");
  InputSlot like = Input("Like", "The chunks.", kShapeOnly);
  OutputSlot out = Output("Out", "Kept, with the rows of Last for those.");

  void InferShape(Context& ctx) const override {
    const Sequences states = OneRowAtMost(ctx, kept);
    const Sequences chunks = SequencesOf(ctx.LoDOf(like));
    ctx.ExpectShape(last, ctx.TypeOf(kept), ctx.DimsOf(kept).With(0, ctx.AtRunTime(states.count)));
    LoDBuilder lengths(1);
    for (int64_t i = 0; i < states.count; ++i)
      lengths.AddLength(0, chunks.Length(i) > 0 ? 1 : states.Length(i));
    const LoD lod = lengths.Build();
    ctx.SetShape(out, ctx.TypeOf(kept), ctx.DimsOf(kept).With(0, ctx.AtRunTime(lod.NumRows())));
    ctx.SetLoD(out, lod);
  }

  void Compute(Context& ctx) const {
    const Sequences states = SequencesOf(ctx.LoDOf(kept));
    const Sequences chunks = SequencesOf(ctx.LoDOf(like));
    std::byte* result = ctx.WriteBytes(out);
    RowCopies copies(ctx.Input<Tensor>(kept).row_bytes());
    for (int64_t i = 0; i < states.count; ++i) {
      if (chunks.Length(i) > 0) {
        copies.Append(result, ctx.ReadBytes(last), {i, i + 1});
      } else {
        copies.Append(result, ctx.ReadBytes(kept), {states.First(i), states.First(i + 1)});
      }
    }
    copies.Run(ctx.device());
  }
};
LODFLOW_INTERNAL_OPERATOR(next_state, NextState, NotDifferentiable,
                          "The state that each stream keeps after a chunk.");

struct CountRows : Operator {
  using Operator::Operator;
  InputSlot kept = Input("Kept", "int64: the rows that each of N streams has had.", kHostValue);
  InputSlot x = Input("X", "The chunks.", kShapeOnly);
  OutputSlot before = Output("Before", "[N, 1]: Kept, with 0 for a new stream.");
  OutputSlot out = Output("Out", "The same after the chunks, as N sequences of one row.");

  bool RunsOnHost() const override { return true; }

  void InferShape(Context& ctx) const override {
    const int64_t count = OneRowAtMost(ctx, kept).count;
    for (const OutputSlot slot : {before, out})
      ctx.SetShape(slot, DataType::kInt64, {ctx.AtRunTime(count), 1});
    ctx.SetLoD(out, EqualLengths(count, 1));
  }

  void Compute(Context& ctx) const {
    const Sequences states = SequencesOf(ctx.LoDOf(kept));
    const Sequences chunks = SequencesOf(ctx.LoDOf(x));
    const auto* counts = ctx.Read<int64_t>(kept);
    auto* earlier = ctx.WriteOrScratch<int64_t>(before, states.count);
    auto* later = ctx.WriteOrScratch<int64_t>(out, states.count);
    for (int64_t i = 0; i < states.count; ++i) {
      earlier[i] = states.Length(i) > 0 ? counts[states.First(i)] : 0;
      LODFLOW_CHECK(earlier[i] >= 0 && earlier[i] < int64_t{1} << 60,
                    "a stream claims to have had {} rows", earlier[i]);
      later[i] = earlier[i] + chunks.Length(i);
    }
  }
};
LODFLOW_INTERNAL_OPERATOR(count_rows, CountRows, NotDifferentiable,
                          "Counts the rows of each stream, on the host.");

}  // namespace
}  // namespace lodflow
