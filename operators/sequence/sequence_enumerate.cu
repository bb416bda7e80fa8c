//   windows of 2 over [[1, 2, 3], [4]]   give   [[[1, 2], [2, 3], [3, 0]], [[4, 0]]]
#include "framework/registry.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

struct SequenceEnumerate : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Sequences of integers: [T, 1].");
  OutputSlot out = Output("Out", "[T, win_size], with X's LoD: Out[t, k] is X[t + k].");
  int win_size = RequiredAttr<int>("win_size", "The number of tokens in a window.");
  int pad_value = Attr("pad_value", 0, "The token past the end of a sequence.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(win_size > 0, "win_size is {}, but must be positive", win_size);
    ExpectTokens(ctx, x, {ctx, x, InputSlot()});
    ctx.ShareShape(x, out, {ctx.DimsOf(x)[0], win_size});
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t width = win_size;
    const T pad = pad_value;
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEachPosition(
        ctx.device(), ctx.LoDOf(x), width, 1, LODFLOW_LAMBDA(const Position& p) {
          for (int64_t k = p.first; k < p.last; ++k) {
            result[p.row * width + k] = p.row + k < p.end ? in[p.row + k] : pad;
          }
        });
  }
};

LODFLOW_OPERATOR(sequence_enumerate, SequenceEnumerate, NoGradient,
                 "The n-gram that starts at each step of each last-level sequence.");
LODFLOW_KERNELS(sequence_enumerate, SequenceEnumerate, int32_t, int64_t);

}  // namespace
}  // namespace lodflow
