// Rounding, remainders and waves. An Expression has no instruction for these, so they run element
// by element.
#include <cmath>

#include "operators/math/binary.h"

namespace lodflow {
namespace {

template <class Function>
struct Pointwise : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The result, with X's shape and LoD.");

  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out); }

  template <class T>
  void Compute(Context& ctx) const {
    const T* in = ctx.Read<T>(x);
    T* y = ctx.Write<T>(out);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(),
        LODFLOW_LAMBDA(int64_t i) { y[i] = Function().Y(in[i]); });
  }
};

template <class Function>
struct WaveGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectSameShape(dout, x);
    ctx.ShareShape(x, din);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const T* in = ctx.Read<T>(x);
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.Write<T>(din);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(),
        LODFLOW_LAMBDA(int64_t i) { dx[i] = dy[i] * Function().Slope(in[i]); });
  }
};

struct Sine {
  LODFLOW_FORMULA Y(T x) const { return std::sin(x); }
  LODFLOW_FORMULA Slope(T x) const { return std::cos(x); }
};
LODFLOW_OPERATOR(sin, Pointwise<Sine>, PlainGradient, "The sine.");
LODFLOW_KERNELS(sin, Pointwise<Sine>, float, double);
LODFLOW_OPERATOR(sin_grad, WaveGrad<Sine>, NotDifferentiable, "The gradient of sin.");
LODFLOW_KERNELS(sin_grad, WaveGrad<Sine>, float, double);

struct Cosine {
  LODFLOW_FORMULA Y(T x) const { return std::cos(x); }
  LODFLOW_FORMULA Slope(T x) const { return -std::sin(x); }
};
LODFLOW_OPERATOR(cos, Pointwise<Cosine>, PlainGradient, "The cosine.");
LODFLOW_KERNELS(cos, Pointwise<Cosine>, float, double);
LODFLOW_OPERATOR(cos_grad, WaveGrad<Cosine>, NotDifferentiable, "The gradient of cos.");
LODFLOW_KERNELS(cos_grad, WaveGrad<Cosine>, float, double);

struct StepGrad : Operator {
  using Operator::Operator;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.", kShapeOnly);
  OutputSlot dx = Output("X@GRAD", "Zeros.", kOptional);

  void InferShape(Context& ctx) const override { ctx.ShareShape(dout, dx); }
  void Compute(Context& ctx) const { ctx.WriteZeroBytes(dx); }
};

#define LODFLOW_ROUNDING(type, Name, doc)                      \
  struct Name {                                                \
    LODFLOW_FORMULA Y(T x) const { return std::type(x); }      \
  };                                                           \
  LODFLOW_OPERATOR(type, Pointwise<Name>, PlainGradient, doc); \
  LODFLOW_KERNELS(type, Pointwise<Name>, float, double);       \
  LODFLOW_OPERATOR(type##_grad, StepGrad, NotDifferentiable, "The gradient of " #type ".")

LODFLOW_ROUNDING(floor, Floor, "Rounds down.");
LODFLOW_ROUNDING(ceil, Ceil, "Rounds up.");
LODFLOW_ROUNDING(round, Round, "Rounds to the nearest whole number; halves go away from zero.");

template <class Function>
struct Division : Broadcasting {
  using Broadcasting::Broadcasting;

  void InferShape(Context& ctx) const override { InferShapeAs(ctx.TypeOf(x), ctx); }

  template <class T>
  void Compute(Context& ctx) const {
    const std::array<Operand<T>, 2> operands = Operands<T>(ctx);
    const Operand<T> a = operands[0];
    const Operand<T> b = operands[1];
    T* result = ctx.Write<T>(out);
    const FaultReporter faults = ctx.Faults("integer division by zero, at element {0} of Y");
    ForEachStrip(
        ctx.device(), 1, ctx.Output<Tensor>(out)->numel(), 8,
        LODFLOW_LAMBDA(int64_t, int64_t first, int width) {
          for (int64_t i = first; i < first + width; ++i) {
            const bool undefined = std::is_integral_v<T> && b[i] == 0;
            if (undefined) faults.Raise(b.broadcast.Source(i), 0);
            result[i] = undefined ? 0 : Function().Z(a[i], b[i]);
          }
        });
  }
};

// The processor traps on the lowest integer over -1.
struct Quotient {
  LODFLOW_FORMULA Z(T x, T y) const { return y == -1 ? T(0 - static_cast<uint64_t>(x)) : x / y; }
};
LODFLOW_OPERATOR(elementwise_floordiv, Division<Quotient>, NoGradient,
                 "x / y for integers. Despite the name it rounds towards zero, as Fluid 1.8 does.");
LODFLOW_KERNELS(elementwise_floordiv, Division<Quotient>, int32_t, int64_t);

struct Remainder {
  LODFLOW_FORMULA Z(T x, T y) const {
    if constexpr (std::is_integral_v<T>) {
      return y == -1 ? 0 : x % y;
    } else {
      const T rest = std::fmod(x, y);
      return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
    }
  }
};
LODFLOW_OPERATOR(elementwise_mod, Division<Remainder>, NotDifferentiable,
                 "The remainder of x / y. As in Fluid 1.8, it has the sign of x for integers, and "
                 "that of y for floats.");
LODFLOW_KERNELS(elementwise_mod, Division<Remainder>, LODFLOW_NUMBER_TYPES);

}  // namespace
}  // namespace lodflow
