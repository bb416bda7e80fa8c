// Elementary functions of one tensor.
#include "operators/common/constants.h"
#include "operators/common/overrides.h"
#include "operators/math/unary.h"
#include "platform/cpu/pow.h"

namespace lodflow {
namespace {

struct Exponential {
  LODFLOW_FORMULA Y(T x) const { return Exp(x); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const { return MultiplyNoNan(dy, y); }
};
LODFLOW_ACTIVATION(exp, Exponential, "e to the power x.");

// Near 0 the subtraction would cancel most digits. There exp(x) - 1 = tanh(x / 2) (exp(x) + 1).
struct ExponentialLessOne {
  LODFLOW_FORMULA Y(T x) const {
    const T power = Exp(x);
    return Select(Abs(x) < T(0.5), Tanh(T(0.5) * x) * (power + T(1)), power - T(1));
  }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return MultiplyNoNan(dy, Exp(x)); }
};
LODFLOW_ACTIVATION(expm1, ExponentialLessOne, "exp(x) - 1, which stays accurate near 0.");

struct Logarithm {
  LODFLOW_FORMULA Y(T x) const { return Log(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return MultiplyNoNan(dy, T(1) / x); }
};
LODFLOW_ACTIVATION(log, Logarithm, "The natural logarithm.");

struct LogarithmOfOnePlus {
  LODFLOW_FORMULA Y(T x) const { return Log1p(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return MultiplyNoNan(dy, T(1) / (T(1) + x)); }
};
LODFLOW_ACTIVATION(log1p, LogarithmOfOnePlus, "log(1 + x), which stays accurate near 0.");

struct SquareRoot {
  LODFLOW_FORMULA Y(T x) const { return Sqrt(x); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const { return MultiplyNoNan(dy, T(0.5) / y); }
};
LODFLOW_ACTIVATION(sqrt, SquareRoot, "The square root.");

struct Absolute : Arithmetic {
  LODFLOW_FORMULA Y(T x) const { return Abs(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    return Select(x > T(0), dy, Select(x < T(0), -dy, T(0)));
  }
};
LODFLOW_ACTIVATION(abs, Absolute, "|x|. The slope at 0 is 0.");

struct Square : Arithmetic {
  LODFLOW_FORMULA Y(T x) const { return x * x; }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return MultiplyNoNan(dy, T(2) * x); }
};
LODFLOW_ACTIVATION(square, Square, "x².");

struct ReciprocalRoot : Arithmetic {
  LODFLOW_FORMULA Y(T x) const { return T(1) / Sqrt(x); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const {
    return MultiplyNoNan(MultiplyNoNan(dy, y), T(-0.5) * y * y);
  }
};
LODFLOW_ACTIVATION(rsqrt, ReciprocalRoot, "1 / √x.");

struct Reciprocal : Arithmetic {
  LODFLOW_FORMULA Y(T x) const { return T(1) / x; }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const { return MultiplyNoNan(MultiplyNoNan(dy, y), -y); }
};
LODFLOW_ACTIVATION(reciprocal, Reciprocal, "1 / x.");

// Multiplying by the reciprocal would round twice.
struct DivideBy : Arithmetic {
  explicit DivideBy(Operator& op) : divisor(op.Attr("divisor", 1.0, "The constant.")) {}
  LODFLOW_FORMULA Y(T x) const { return x / T(divisor); }
  LODFLOW_FORMULA Dx(T /*x*/, T /*y*/, T dy) const { return dy / T(divisor); }
  double divisor;
};
LODFLOW_ACTIVATION(divide_by, DivideBy, "x / divisor.");

struct Sign : Arithmetic {
  LODFLOW_FORMULA Y(T x) const { return Select(x > T(0), T(1), Select(x < T(0), T(-1), Abs(x))); }
};
LODFLOW_OPERATOR(sign, Unary<Sign>, NoGradient, "1, 0 or -1, or NaN for NaN.");
LODFLOW_KERNELS(sign, Unary<Sign>, float, double);

struct ConstantPower {
  explicit ConstantPower(Operator& op)
      : factor(op, "factor", 1.0, "The exponent.", "FactorTensor") {}
  bool Resolve(Context& ctx) { return factor.Resolve(ctx); }
  LODFLOW_FORMULA Y(T x) const { return Pow(x, T(factor.value)); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    return MultiplyNoNan(dy, T(factor.value) * Pow(x, T(Lowered())));
  }
  LODFLOW_HOST_DEVICE double Lowered() const { return factor.value == 0 ? 0 : factor.value - 1; }
  // Writes y, or dx if there is a `dy`. The build for the GPU never calls it.
  [[maybe_unused]] bool TrySimd(int threads, const float* x, const float* dy, float* out,
                                int64_t count) const {
    if (dy == nullptr) {
      simd::Pow(threads, x, factor.value, out, count);
    } else {
      simd::PowGrad(threads, x, factor.value, Lowered(), dy, out, count);
    }
    return true;
  }
  Overridable<double> factor;
};
LODFLOW_ACTIVATION(pow, ConstantPower, "x to the power `factor`, which counts as a constant.");

struct Clip : Arithmetic {
  explicit Clip(Operator& op)
      : low(op, "min", std::nullopt, "The lower bound.", "Min"),
        high(op, "max", std::nullopt, "The upper bound.", "Max") {}
  bool Valid() const { return low.value <= high.value; }
  bool Resolve(Context& ctx) {
    const bool new_low = low.Resolve(ctx);
    const bool new_high = high.Resolve(ctx);
    LODFLOW_CHECK(Valid(), "min {} is above max {}", low.value, high.value);
    return new_low || new_high;
  }
  bool KeepsZeros() const {
    return !low.overridden() && !high.overridden() && low.value <= 0 && high.value >= 0;
  }
  LODFLOW_FORMULA Y(T x) const { return Min(Max(x, T(low.value)), T(high.value)); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    return Select(x > T(low.value), Select(x < T(high.value), dy, T(0)), T(0));
  }
  Overridable<double> low;
  Overridable<double> high;
};
LODFLOW_ACTIVATION(clip, Clip, "x, clamped to constant bounds. The slope at a bound is 0.");

struct Scale : Arithmetic {
  explicit Scale(Operator& op)
      : scale(op, "scale", 1.0, "The factor.", "ScaleTensor"),
        bias(op.Attr("bias", 0.0, "The offset.")),
        bias_after(op.Attr("bias_after_scale", true, "Whether the offset is added last.")) {}
  bool Resolve(Context& ctx) { return scale.Resolve(ctx); }
  LODFLOW_FORMULA Y(T x) const {
    if (bias == 0) return T(scale.value) * x;
    if (scale.value == 1) return x + T(bias);
    return bias_after ? T(scale.value) * x + T(bias) : T(scale.value) * (x + T(bias));
  }
  LODFLOW_FORMULA Dx(T /*x*/, T /*y*/, T dy) const { return T(scale.value) * dy; }
  bool KeepsZeros() const { return bias == 0; }
  Overridable<double> scale;
  double bias;
  bool bias_after;
};

struct CheckedScale : Unary<Scale> {
  using Unary::Unary;

  template <class T>
  void Compute(Context& ctx) const {
    if constexpr (std::is_integral_v<T>) {
      ConstantAs<T>(map.function().formula.scale.Get(ctx));
      ConstantAs<T>(map.function().formula.bias);
    }
    Unary::Compute<T>(ctx);
  }
};

void ScaleGradient(GradientMaker& g) {
  const Names dout = g.OutputGradient("Out");
  OpDesc op = {"scale", {{"X", dout}}, {{"Out", g.InputGradient("X")}}, g.attrs()};
  if (!g.Input("ScaleTensor").empty()) op.SetInput("ScaleTensor", g.Input("ScaleTensor"));
  op.SetAttr("bias", 0.0);
  g.Add(op);

  // The factor's own gradient is Σ dout × what it multiplied.
  const Names dscale = g.InputGradient("ScaleTensor");
  OpDesc multiplied = {"scale", {{"X", g.Input("X")}}, {{"Out", dscale}}, g.attrs()};
  const Attribute* after = multiplied.FindAttr("bias_after_scale");
  if (after == nullptr || after->As<bool>()) multiplied.SetAttr("bias", 0.0);
  multiplied.SetAttr("scale", 1.0);
  g.Add(multiplied);
  g.Add({"elementwise_mul", {{"X", dscale}, {"Y", dout}}, {{"Out", dscale}}});
  g.Add({"reduce_sum", {{"X", dscale}}, {{"Out", dscale}}, {{"reduce_all", true}}});
  g.Add({"reshape_grad",
         {{"X", g.Input("ScaleTensor")}, {"Out@GRAD", dscale}},
         {{"X@GRAD", dscale}}});
}

LODFLOW_OPERATOR(scale, CheckedScale, ScaleGradient,
                 "scale × x + bias, or scale × (x + bias). For an integer X, both constants are "
                 "first rounded towards zero.");
LODFLOW_KERNELS(scale, CheckedScale, LODFLOW_NUMBER_TYPES);

}  // namespace
}  // namespace lodflow
