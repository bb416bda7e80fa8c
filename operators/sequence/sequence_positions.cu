//   [[a, b, c], [], [d, e]]   gives   [[0, 1, 2], [], [0, 1]]
#include "framework/registry.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

struct SequencePositions : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A batch of sequences.", kShapeOnly);
  OutputSlot out = Output("Out", "int64 [T, 1], with X's LoD.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    ctx.LoDOf(x);
    ctx.SetShape(out, DataType::kInt64, {ctx.DimsOf(x)[0], 1});
    ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    Write(ctx.device(), ctx.LoDOf(x), ctx.Write<int64_t>(out));
  }

  static void Write(DeviceContext& device, const LoD& lod, int64_t* positions) {
    ForEachPosition(
        device, lod, 1, 1,
        LODFLOW_LAMBDA(const Position& p) { positions[p.row] = p.row - p.begin; });
  }
};

LODFLOW_OPERATOR(sequence_positions, SequencePositions, NoGradient,
                 "The position of each row in its last-level sequence, from 0.");
LODFLOW_KERNELS(sequence_positions, SequencePositions, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
