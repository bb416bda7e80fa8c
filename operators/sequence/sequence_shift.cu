//   [[1, 2, 3], [], [4, 5]]   shifted by 1 gives   [[0, 1, 2], [], [0, 4]]
//                             and by -1            [[2, 3, 0], [], [5, 0]]
#include "framework/registry.h"
#include "operators/common/constants.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

struct SequenceShift : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A batch of sequences.");
  OutputSlot out = Output("Out", "With X's shape and LoD: Out[t] is X[t - shift].");
  int shift = Attr("shift", 1, "By how many steps rows move later; if negative, earlier.");
  double fill_value = Attr("fill_value", 0.0, "The value of the rows to which none moves.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(shift != std::numeric_limits<int>::min(), "a shift of {} is too far", shift);
    LODFLOW_CHECK(IsFloat(ctx.TypeOf(x)) || fill_value == std::trunc(fill_value),
                  "fill_value is {}, but X holds {}", fill_value, ctx.TypeOf(x));
    ctx.LoDOf(x);
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t width = RowWidth(ctx, x);
    const int64_t distance = shift;
    const T fill = ConstantAs<T>(fill_value);
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEachPosition(
        ctx.device(), ctx.LoDOf(x), width, 1, LODFLOW_LAMBDA(const Position& p) {
          const int64_t from = p.row - distance;
          const bool inside = from >= p.begin && from < p.end;
          for (int64_t j = p.first; j < p.last; ++j) {
            result[p.row * width + j] = inside ? in[from * width + j] : fill;
          }
        });
  }
};

void SequenceShiftGradient(GradientMaker& g) {
  OpDesc op = {"sequence_shift",
               {{"X", g.OutputGradient("Out")}},
               {{"Out", g.InputGradient("X")}},
               g.attrs()};
  const Attribute* shift = op.FindAttr("shift");
  op.SetAttr("shift", shift != nullptr ? -shift->As<int>() : -1);
  op.SetAttr("fill_value", 0.0);
  g.Add(op);
}

LODFLOW_OPERATOR(sequence_shift, SequenceShift, SequenceShiftGradient,
                 "Moves the rows of each last-level sequence along it. None enters another.");
LODFLOW_KERNELS(sequence_shift, SequenceShift, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
