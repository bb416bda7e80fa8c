//   [[1, 2, 3], [], [4, 5]]   gives   [[3, 2, 1], [], [5, 4]]
#include "framework/registry.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

struct SequenceReverse : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A batch of sequences.");
  OutputSlot y = Output("Y", "The reversed sequences, with X's shape and LoD.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    ctx.LoDOf(x);
    ctx.ShareShape(x, y);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t width = RowWidth(ctx, x);
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(y);
    ForEachPosition(
        ctx.device(), ctx.LoDOf(x), width, 1, LODFLOW_LAMBDA(const Position& p) {
          const T* from = in + (p.begin + p.end - 1 - p.row) * width;
          for (int64_t j = p.first; j < p.last; ++j) result[p.row * width + j] = from[j];
        });
  }
};

void ReverseGradient(GradientMaker& g) {
  g.Add({"sequence_reverse", {{"X", g.OutputGradient("Y")}}, {{"Y", g.InputGradient("X")}}});
}

LODFLOW_OPERATOR(sequence_reverse, SequenceReverse, ReverseGradient,
                 "Reverses the rows of each last-level sequence.");
LODFLOW_KERNELS(sequence_reverse, SequenceReverse, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
