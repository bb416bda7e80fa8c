#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/math/broadcast.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct SelectOp : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The values for true.");
  InputSlot y = Input("Y", "The values for false.");
  InputSlot condition = Input("Condition", "bool.");
  OutputSlot out = Output("Out", "The result, with no LoD.");

  // An operand that is stretched along the first axis of the result is a weight.
  Independence Independent(Context& ctx) const override {
    const int rank =
        std::max({ctx.DimsOf(x).rank(), ctx.DimsOf(y).rank(), ctx.DimsOf(condition).rank()});
    const auto if_rows = [&](InputSlot slot) {
      return ctx.DimsOf(slot).rank() == rank && ctx.DimsOf(slot)[0] != 1 ? slot : InputSlot();
    };
    return RowWise({if_rows(x), if_rows(y), if_rows(condition)});
  }

  void InferShape(Context& ctx) const override {
    ctx.ExpectType(y, ctx.TypeOf(x));
    ctx.ExpectType(condition, DataType::kBool);
    ctx.ExpectAligned(y, x);
    for (const InputSlot choice : {x, y}) ctx.ExpectAligned(condition, choice);
    const Dims values = Align(ctx.DimsOf(x), ctx.DimsOf(y), -1).out;
    ctx.SetShape(out, ctx.TypeOf(x), Align(values, ctx.DimsOf(condition), -1).out);
  }

  // An operand along the last axis of the result.
  template <class T>
  struct Lines {
    Lines(Context& ctx, InputSlot slot, const Dims& whole)
        : data(ctx.Read<T>(slot)),
          broadcast(Align(whole, ctx.DimsOf(slot), -1).y, whole),
          step(ctx.DimsOf(slot).back() == 1 ? 0 : 1) {}

    const T* data;
    Broadcast broadcast;
    int step;
  };

  template <class T>
  void Compute(Context& ctx) const {
    const Dims& dims = ctx.Output<Tensor>(out)->dims();
    const Lines<bool> which(ctx, condition, dims);
    const Lines<T> yes(ctx, x, dims), no(ctx, y, dims);
    const int64_t columns = dims.back();
    T* result = ctx.Write<T>(out);
    ForEachStrip(
        ctx.device(), dims.Product(0, dims.rank() - 1), columns, 2,
        LODFLOW_LAMBDA(int64_t line, int64_t first, int width) {
          const int64_t i = line * columns + first;
          const bool* c = which.data + which.broadcast.Source(i);
          const T* a = yes.data + yes.broadcast.Source(i);
          const T* b = no.data + no.broadcast.Source(i);
          for (int j = 0; j < width; ++j)
            result[i + j] = c[j * which.step] ? a[j * yes.step] : b[j * no.step];
        });
  }
};

void SelectGradient(GradientMaker& g) {
  const Names dout = g.OutputGradient("Out");
  for (const auto& [own, other] : {std::pair("X", "Y"), std::pair("Y", "X")}) {
    const Names d = g.InputGradient(own);
    g.Add({"fill_any_like", {{"X", dout}}, {{"Out", d}}});
    g.Add({"select", {{own, dout}, {other, d}, {"Condition", g.Input("Condition")}}, {{"Out", d}}});
    g.Add({"expand_as_v2_grad",
           {{"X", g.Input(own)}, {"Y", dout}, {"Out@GRAD", d}},
           {{"X@GRAD", d}}});
  }
}

LODFLOW_OPERATOR(select, SelectOp, SelectGradient, "Like where, but all three broadcast.");
LODFLOW_KERNELS(select, SelectOp, bool, LODFLOW_NUMBER_TYPES);

}  // namespace
}  // namespace lodflow
