//   [[0, 0], [0, 0]] with ids [[1, 1], [0]] and updates [[2, 3], [4]]   gives   [[0, 5], [4, 0]]
#include "framework/registry.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

void CheckInputs(Context& ctx, InputSlot table, InputSlot ids, InputSlot updates) {
  ctx.ExpectShape(table, ctx.TypeOf(updates),
                  {ctx.AtRunTime(SequencesOf(ctx.LoDOf(ids)).count), kUnknown});
  ctx.ExpectType(ids, DataType::kInt64);
  ExpectColumn(ctx, ids);
  ExpectColumn(ctx, updates);
  ExpectSameLengths(ctx, updates, ids);
}

// The element of `table` that each row of Ids names, or -1 for a bad id.
const int64_t* Targets(Context& ctx, InputSlot table, InputSlot ids) {
  const int64_t width = ctx.DimsOf(table)[1];
  const FaultReporter faults = ctx.Faults("the id {0} is outside a row of {1} columns");
  const auto* columns = ctx.Read<int64_t>(ids);
  auto* targets = ctx.Scratch<int64_t>(ctx.DimsOf(ids)[0]);
  ForEachPosition(
      ctx.device(), ctx.LoDOf(ids), 1, 2, LODFLOW_LAMBDA(const Position& p) {
        const int64_t column = columns[p.row];
        targets[p.row] = faults.InRange(column, width) ? p.sequence * width + column : -1;
      });
  return targets;
}

struct SequenceScatter : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "[N, D].");
  InputSlot ids = Input("Ids", "N sequences of int64 columns: [T, 1].");
  InputSlot updates = Input("Updates", "[T, 1], with the LoD of Ids.");
  OutputSlot out = Output("Out", "X, with the updates of sequence i added to row i.");

  Independence Independent(Context& /*ctx*/) const override {
    return SequenceWise({x, ids, updates});
  }

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx, x, ids, updates);
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const auto& table = ctx.Input<Tensor>(x);
    T* result = ctx.Write<T>(out);
    ctx.device().Copy(result, ctx.place(), table.raw_data(), ctx.place(), table.bytes());
    ctx.device().AddRows({kTypeOf<T>, Targets(ctx, x, ids), ctx.Read<T>(updates),
                          ctx.DimsOf(ids)[0], 1, table.numel()},
                         result);
  }
};

struct SequenceScatterGrad : Operator {
  using Operator::Operator;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  InputSlot ids = Input("Ids", "As in the forward operator.");
  InputSlot updates = Input("Updates", "As in the forward operator.", kShapeOnly);
  OutputSlot dx = Output("X@GRAD", "Out@GRAD itself.", kOptional);
  OutputSlot dupdates = Output("Updates@GRAD", "Its elements at Ids.", kOptional);

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx, dout, ids, updates);
    ctx.ShareShape(dout, dx);
    ctx.ShareShape(updates, dupdates);
  }

  template <class T>
  void Compute(Context& ctx) const {
    ctx.Share(ctx.Input<Tensor>(dout), dx);
    if (!ctx.Wants(dupdates)) return;
    const int64_t* targets = Targets(ctx, dout, ids);
    const T* table = ctx.Read<T>(dout);
    T* result = ctx.Write<T>(dupdates);
    ForEach(
        ctx.device(), ctx.DimsOf(ids)[0],
        LODFLOW_LAMBDA(int64_t t) { result[t] = targets[t] >= 0 ? table[targets[t]] : T(0); });
  }
};

LODFLOW_DIFFERENTIABLE(
    sequence_scatter, SequenceScatter, SequenceScatterGrad,
    "Adds each sequence of updates to some columns of one row. Repeated ids add up.");

}  // namespace
}  // namespace lodflow
