// Python's &, |, ^ and ~, which Paddle 2 also writes for masks.
#include "operators/math/binary.h"

namespace lodflow {
namespace {

enum class Bits { kAnd, kOr, kXor };

template <Bits kBits>
struct Bitwise : Broadcasting {
  using Broadcasting::Broadcasting;

  void InferShape(Context& ctx) const override { InferShapeAs(ctx.TypeOf(x), ctx); }

  template <class T>
  void Compute(Context& ctx) const {
    const std::array<Operand<T>, 2> operands = Operands<T>(ctx);
    const Operand<T> a = operands[0];
    const Operand<T> b = operands[1];
    T* result = ctx.Write<T>(out);
    ForEach(
        ctx.device(), ctx.Output<Tensor>(out)->numel(), LODFLOW_LAMBDA(int64_t i) {
          const int64_t p = a[i];
          const int64_t q = b[i];
          result[i] =
              static_cast<T>(kBits == Bits::kAnd ? p & q : (kBits == Bits::kOr ? p | q : p ^ q));
        });
  }
};

struct BitwiseNot : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Integers or bool.");
  OutputSlot out = Output("Out", "The result, with X's shape and LoD.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}); }
  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out); }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t all_bits = std::is_same_v<T, bool> ? 1 : -1;
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(),
        LODFLOW_LAMBDA(int64_t i) { result[i] = static_cast<T>(int64_t{in[i]} ^ all_bits); });
  }
};

#define LODFLOW_BITWISE(type, Op, doc)         \
  LODFLOW_OPERATOR(type, Op, NoGradient, doc); \
  LODFLOW_KERNELS(type, Op, bool, int32_t, int64_t)

LODFLOW_BITWISE(bitwise_and, Bitwise<Bits::kAnd>, "The bits that are set in both.");
LODFLOW_BITWISE(bitwise_or, Bitwise<Bits::kOr>, "The bits that are set in either.");
LODFLOW_BITWISE(bitwise_xor, Bitwise<Bits::kXor>, "The bits that are set in one but not both.");
LODFLOW_BITWISE(bitwise_not, BitwiseNot, "The bits that are not set.");

}  // namespace
}  // namespace lodflow
