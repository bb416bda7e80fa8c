#include "operators/math/binary.h"

namespace lodflow {
namespace {

struct Add {
  LODFLOW_FORMULA Z(T x, T y) const { return x + y; }
  LODFLOW_FORMULA Dx(T /*x*/, T /*y*/, T /*z*/, T dz) const { return dz; }
  LODFLOW_FORMULA Dy(T /*x*/, T /*y*/, T /*z*/, T dz) const { return dz; }
};
LODFLOW_ELEMENTWISE(elementwise_add, Add, "x + y.");

struct Subtract {
  LODFLOW_FORMULA Z(T x, T y) const { return x - y; }
  LODFLOW_FORMULA Dx(T /*x*/, T /*y*/, T /*z*/, T dz) const { return dz; }
  LODFLOW_FORMULA Dy(T /*x*/, T /*y*/, T /*z*/, T dz) const { return -dz; }
};
LODFLOW_ELEMENTWISE(elementwise_sub, Subtract, "x - y.");

struct Multiply {
  LODFLOW_FORMULA Z(T x, T y) const { return x * y; }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T /*z*/, T dz) const { return MultiplyNoNan(dz, y); }
  LODFLOW_FORMULA Dy(T x, T /*y*/, T /*z*/, T dz) const { return MultiplyNoNan(dz, x); }
  bool KeepsZeros() const { return true; }
};
LODFLOW_ELEMENTWISE(elementwise_mul, Multiply, "x × y.");

struct Maximum {
  LODFLOW_FORMULA Z(T x, T y) const { return Max(x, y); }
  LODFLOW_FORMULA Dx(T x, T y, T /*z*/, T dz) const { return Select(x > y, dz, T(0)); }
  LODFLOW_FORMULA Dy(T x, T y, T /*z*/, T dz) const { return Select(x > y, T(0), dz); }
};
LODFLOW_ELEMENTWISE(elementwise_max, Maximum, "The larger. On a tie, Y gets the gradient.");

struct Minimum {
  LODFLOW_FORMULA Z(T x, T y) const { return Min(x, y); }
  LODFLOW_FORMULA Dx(T x, T y, T /*z*/, T dz) const { return Select(x < y, dz, T(0)); }
  LODFLOW_FORMULA Dy(T x, T y, T /*z*/, T dz) const { return Select(x < y, T(0), dz); }
};
LODFLOW_ELEMENTWISE(elementwise_min, Minimum, "The smaller. On a tie, Y gets the gradient.");

// The guards give the limits at x = 0, where the plain formulas give 0 × ∞.
struct Power {
  LODFLOW_FORMULA Z(T x, T y) const { return Pow(x, y); }
  LODFLOW_FORMULA Dx(T x, T y, T /*z*/, T dz) const {
    return MultiplyNoNan(dz, y * Pow(x, Select(Abs(y) > T(0), y - T(1), y)));
  }
  LODFLOW_FORMULA Dy(T x, T y, T /*z*/, T dz) const {
    return MultiplyNoNan(dz, Pow(x, y) * Log(Select(Abs(x) > T(0), x, T(1))));
  }
};
LODFLOW_ELEMENTWISE(elementwise_pow, Power, "x to the power y.");

struct Divide {
  LODFLOW_FORMULA Z(T x, T y) const {
    // The processor traps on a divisor of 0, and on the lowest integer over -1.
    if constexpr (std::is_integral_v<T>) {
      if (y == 0 || y == -1) return x * y;
    }
    return x / y;
  }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T /*z*/, T dz) const { return MultiplyNoNan(dz, T(1) / y); }
  LODFLOW_FORMULA Dy(T /*x*/, T y, T z, T dz) const { return MultiplyNoNan(dz, -z / y); }
};

struct CheckedDivide : Binary<Divide> {
  using Binary::Binary;

  template <class T>
  void Compute(Context& ctx) const {
    Binary::Compute<T>(ctx);
    if (!std::is_integral_v<T> || ctx.Output<Tensor>(out)->numel() == 0) return;
    const T* divisors = ctx.Read<T>(y);
    const FaultReporter faults = ctx.Faults("integer division by zero, at element {0} of Y");
    ForEachStrip(
        ctx.device(), 1, ctx.Input<Tensor>(y).numel(), 1,
        LODFLOW_LAMBDA(int64_t, int64_t first, int width) {
          for (int64_t i = first; i < first + width; ++i) {
            if (divisors[i] == 0) faults.Raise(i, 0);
          }
        });
  }
};
LODFLOW_OPERATOR(elementwise_div, CheckedDivide, PlainGradient,
                 "x / y. Integers round towards zero, and dividing them by zero is an error.");
LODFLOW_KERNELS(elementwise_div, CheckedDivide, LODFLOW_NUMBER_TYPES);
LODFLOW_GRADIENT(elementwise_div, BinaryGrad<Divide>, float, double);

}  // namespace
}  // namespace lodflow
