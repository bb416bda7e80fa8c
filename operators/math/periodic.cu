// Waves, rounding and remainders.
#include <array>
#include <cmath>

#include "operators/common/paddle2.h"
#include "operators/common/simd_kernel.h"
#include "operators/math/binary.h"
#include "operators/math/unary.h"
#include "platform/cpu/remainder.h"

namespace lodflow {
namespace {

struct Sine {
  LODFLOW_FORMULA Y(T x) const { return Sin(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return MultiplyNoNan(dy, Cos(x)); }
};
LODFLOW_ACTIVATION(sin, Sine, "The sine.");

struct Cosine {
  LODFLOW_FORMULA Y(T x) const { return Cos(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return MultiplyNoNan(dy, -Sin(x)); }
};
LODFLOW_ACTIVATION(cos, Cosine, "The cosine.");

struct Arctangent {
  LODFLOW_FORMULA Y(T x) const { return Atan(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return MultiplyNoNan(dy, T(1) / (T(1) + x * x)); }
};
LODFLOW_ACTIVATION(atan, Arctangent, "The inverse tangent.");

struct StepGrad : Operator {
  using Operator::Operator;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.", kShapeOnly);
  OutputSlot dx = Output("X@GRAD", "Zeros.", kOptional);

  void InferShape(Context& ctx) const override { ctx.ShareShape(dout, dx); }
  void Compute(Context& ctx) const { ctx.WriteZeroBytes(dx); }
};

#define LODFLOW_ROUNDING(type, Name, doc)                                 \
  struct Name##Formula {                                                  \
    LODFLOW_FORMULA Y(T x) const { return Name(x); }                      \
    LODFLOW_FORMULA Dx(T /*x*/, T /*y*/, T /*dy*/) const { return T(0); } \
  };                                                                      \
  LODFLOW_OPERATOR(type, Unary<Name##Formula>, PlainGradient, doc);       \
  LODFLOW_KERNELS(type, Unary<Name##Formula>, float, double);             \
  LODFLOW_GRADIENT(type, StepGrad)

LODFLOW_ROUNDING(floor, Floor, "Rounds down.");
LODFLOW_ROUNDING(ceil, Ceil, "Rounds up.");
LODFLOW_ROUNDING(round, Round, "Rounds to the nearest whole number; halves go away from zero.");
LODFLOW_ROUNDING(rint, Rint,
                 "Rounds to the nearest whole number; halves go to the even one, as in NumPy.");

// Of the divisions below, only the remainder takes floats.
template <class T>
void FloatRemainders(DeviceContext& device, const Operand<T>& x, const Operand<T>& y, T* out,
                     int64_t count) {
  ForEachStrip(device, 1, count, 4, [&](int64_t, int64_t first, int width) {
    std::array<T, kStripWidth> xs;
    std::array<T, kStripWidth> ys;
    const auto strip = [&](const Operand<T>& operand, T* copy) -> const T* {
      if (operand.broadcast.rank == 0) return operand.data + first;
      for (int k = 0; k < width; ++k) copy[k] = operand[first + k];
      return copy;
    };
    simd::Remainders(strip(x, xs.data()), strip(y, ys.data()), out + first, width);
  });
}

template <class Function>
struct Division : Broadcasting {
  using Broadcasting::Broadcasting;
  Function function = {PaddleVersion(*this)};

  void InferShape(Context& ctx) const override { InferShapeAs(ctx.TypeOf(x), ctx); }

  template <class T>
  void Compute(Context& ctx) const {
    const std::array<Operand<T>, 2> operands = Operands<T>(ctx);
    const Operand<T> a = operands[0];
    const Operand<T> b = operands[1];
    T* result = ctx.Write<T>(out);
    if constexpr (kHasSimd<T>) {
      return FloatRemainders(ctx.device(), a, b, result, ctx.Output<Tensor>(out)->numel());
    }
    const Function divide = function;
    const FaultReporter faults = ctx.Faults("integer division by zero, at element {0} of Y");
    const FaultReporter doubts = ctx.Faults(
        "{0} / {1} may round down or towards zero in a file of Paddle 2.5 or of a development "
        "build; save the model again with Paddle 2.6");
    ForEachStrip(
        ctx.device(), 1, ctx.Output<Tensor>(out)->numel(), 8,
        LODFLOW_LAMBDA(int64_t, int64_t first, int width) {
          for (int64_t i = first; i < first + width; ++i) {
            const bool undefined = std::is_integral_v<T> && b[i] == 0;
            if (undefined) faults.Raise(b.broadcast.Source(i), 0);
            if (!undefined && divide.InDoubt(a[i], b[i])) doubts.Raise(a[i], b[i]);
            result[i] = undefined ? 0 : divide.Z(a[i], b[i]);
          }
        });
  }
};

// With the sign of x. The processor traps on the lowest integer over -1.
template <class T>
LODFLOW_HOST_DEVICE T Rest(T x, T y) {
  if constexpr (std::is_integral_v<T>) {
    return y == -1 ? 0 : x % y;
  } else {
    return std::fmod(x, y);
  }
}

// Whether x / y rounds down to another number than it does towards zero.
template <class T>
LODFLOW_HOST_DEVICE bool RoundingsDiffer(T rest, T y) {
  return rest != 0 && (rest < 0) != (y < 0);
}

struct Quotient {
  template <class T>
  LODFLOW_HOST_DEVICE bool InDoubt(T x, T y) const {
    return version >= kPaddle25 && version < kPaddle26 && RoundingsDiffer(Rest(x, y), y);
  }
  LODFLOW_FORMULA Z(T x, T y) const {
    if (y == -1) return T(0 - static_cast<uint64_t>(x));
    return version >= kPaddle26 && RoundingsDiffer(Rest(x, y), y) ? x / y - 1 : x / y;
  }
  int version;
};
LODFLOW_OPERATOR(elementwise_floordiv, Division<Quotient>, NoGradient,
                 "x / y for integers. Despite the name it rounds towards zero, as Fluid 1.8 does. "
                 "From Paddle 2.6 on, it rounds down.");
LODFLOW_KERNELS(elementwise_floordiv, Division<Quotient>, int32_t, int64_t);

struct Remainder {
  template <class T>
  LODFLOW_HOST_DEVICE bool InDoubt(T /*x*/, T /*y*/) const {
    return false;
  }
  LODFLOW_FORMULA Z(T x, T y) const {
    const T rest = Rest(x, y);
    const bool like_y = !std::is_integral_v<T> || version >= kPaddle20;
    return like_y && RoundingsDiffer(rest, y) ? rest + y : rest;
  }
  int version;
};
LODFLOW_OPERATOR(elementwise_mod, Division<Remainder>, NotDifferentiable,
                 "The remainder of x / y. As in Fluid 1.8, it has the sign of x for integers, and "
                 "that of y for floats. From Paddle 2.0 on, it always has that of y.");
LODFLOW_KERNELS(elementwise_mod, Division<Remainder>, LODFLOW_NUMBER_TYPES);

}  // namespace
}  // namespace lodflow
