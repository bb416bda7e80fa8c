#include <numbers>

#include "operators/math/unary.h"
#include "platform/cpu/gelu.h"

namespace lodflow {
namespace {

struct Relu : Arithmetic {
  LODFLOW_FORMULA Y(T x) const { return Max(x, T(0)); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const { return Select(y > T(0), dy, T(0)); }
};
LODFLOW_ACTIVATION(relu, Relu, "max(x, 0). The slope at 0 is 0.");

struct Logistic {
  LODFLOW_FORMULA Y(T x) const { return Sigmoid(x); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const { return MultiplyNoNan(dy, y * (T(1) - y)); }
};
LODFLOW_ACTIVATION(sigmoid, Logistic, "1 / (1 + exp(-x)).");

struct HyperbolicTangent {
  LODFLOW_FORMULA Y(T x) const { return Tanh(x); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const { return MultiplyNoNan(dy, T(1) - y * y); }
};
LODFLOW_ACTIVATION(tanh, HyperbolicTangent, "The hyperbolic tangent.");

struct LeakyRelu : Arithmetic {
  explicit LeakyRelu(Operator& op) : alpha(op.Attr("alpha", 0.02, "The slope below 0.")) {}
  LODFLOW_FORMULA Y(T x) const { return Select(x > T(0), x, T(alpha) * x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return Select(x > T(0), dy, T(alpha) * dy); }
  double alpha;
};

// Some versions of Fluid give the gradient Out and not X. Unless alpha is negative, either will do.
struct LeakyReluGrad : Operator {
  using Operator::Operator;
  InputSlot dy = Input("Out@GRAD", "The gradient of Out.");
  InputSlot x = Input("X", "The forward input.", kOptional);
  InputSlot y =
      Input("Out", "The forward result, if X is absent.", x.size > 0 ? kOptional | kShapeOnly : 0U);
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  Map<UnaryGrad<LeakyRelu>::Function, 3> map{{LeakyRelu(*this)}};
  InputSlot either = x.size > 0 ? x : y;

  void InferShape(Context& ctx) const override {
    ctx.ExpectSameShape(dy, either);
    ctx.ShareShape(either, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    RunResolved<T>(ctx, map, {{{ctx.Read<T>(either)}, {}, {ctx.Read<T>(dy)}}}, ctx.Write<T>(dx),
                   ctx.Input<Tensor>(dy).numel());
  }
};
LODFLOW_DIFFERENTIABLE(leaky_relu, Unary<LeakyRelu>, LeakyReluGrad, "x above 0, else alpha × x.");

// exp(x) - 1 for x <= 0, in a form that cancels no digits near 0.
LODFLOW_FORMULA NegativeExpLessOne(T x) {
  const T t = Tanh(T(0.5) * x);
  return (t + t) / (T(1) - t);
}

struct Elu {
  explicit Elu(Operator& op) : alpha(op.Attr("alpha", 1.0, "Minus the limit at -∞.")) {}
  LODFLOW_FORMULA Y(T x) const { return Select(x > T(0), x, T(alpha) * NegativeExpLessOne(x)); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    return Select(x > T(0), dy, MultiplyNoNan(dy, T(alpha) * Exp(x)));
  }
  double alpha;
};
LODFLOW_ACTIVATION(elu, Elu, "x above 0, else alpha × (exp(x) - 1).");

struct Relu6 : Arithmetic {
  explicit Relu6(Operator& op) : threshold(op.Attr("threshold", 6.0, "The upper bound.")) {}
  LODFLOW_FORMULA Y(T x) const { return Min(Max(x, T(0)), T(threshold)); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const {
    return Select(y > T(0), Select(y < T(threshold), dy, T(0)), T(0));
  }
  double threshold;
};
LODFLOW_ACTIVATION(relu6, Relu6, "x, clamped to [0, threshold].");

// This form of log(1 + exp(z)) cannot overflow.
struct Softplus {
  explicit Softplus(Operator& op)
      : beta(op.Attr("beta", 1.0, "The sharpness of the bend.")),
        threshold(op.Attr("threshold", 40.0, "The result is x where beta × x is above this.")) {}
  LODFLOW_FORMULA Y(T x) const {
    const T z = T(beta) * x;
    return Select(z > T(threshold), x, (Max(z, T(0)) + Log1p(Exp(-Abs(z)))) / T(beta));
  }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    const T z = T(beta) * x;
    return Select(z > T(threshold), dy, MultiplyNoNan(dy, Sigmoid(z)));
  }
  double beta;
  double threshold;
};
LODFLOW_ACTIVATION(softplus, Softplus, "log(1 + exp(beta × x)) / beta.");

struct Softsign : Arithmetic {
  LODFLOW_FORMULA Y(T x) const { return x / (T(1) + Abs(x)); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    const T divisor = T(1) + Abs(x);
    return MultiplyNoNan(dy, T(1) / (divisor * divisor));
  }
};
LODFLOW_ACTIVATION(softsign, Softsign, "x / (1 + |x|).");

struct Swish {
  explicit Swish(Operator& op) : beta(op.Attr("beta", 1.0, "The sharpness of the gate.")) {}
  LODFLOW_FORMULA Y(T x) const { return x * Sigmoid(T(beta) * x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    const T z = T(beta) * x;
    const T gate = Sigmoid(z);
    return MultiplyNoNan(dy, gate * (T(1) + z * (T(1) - gate)));
  }
  double beta;
};
LODFLOW_ACTIVATION(swish, Swish, "x × sigmoid(beta × x).");

struct Silu {
  LODFLOW_FORMULA Y(T x) const { return x * Sigmoid(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    const T gate = Sigmoid(x);
    return MultiplyNoNan(dy, gate * (T(1) + x * (T(1) - gate)));
  }
};
LODFLOW_ACTIVATION(silu, Silu, "x × sigmoid(x).");

struct HardSwish : Arithmetic {
  explicit HardSwish(Operator& op)
      : threshold(op.Attr("threshold", 6.0, "The upper bound of the gate.")),
        scale(op.Attr("scale", 6.0, "The divisor.")),
        offset(op.Attr("offset", 3.0, "The gate at 0.")) {}
  LODFLOW_FORMULA Y(T x) const {
    return x * Min(Max(x + T(offset), T(0)), T(threshold)) * T(1 / scale);
  }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    const T gate = x + T(offset);
    const T slope = Select(gate > T(0), Select(gate < T(threshold), x + gate, T(threshold)), T(0));
    return MultiplyNoNan(dy, slope * T(1 / scale));
  }
  double threshold;
  double scale;
  double offset;
};
LODFLOW_ACTIVATION(hard_swish, HardSwish, "x × (x + offset, clamped to [0, threshold]) / scale.");

struct HardSigmoid : Arithmetic {
  explicit HardSigmoid(Operator& op)
      : slope(op.Attr("slope", 0.2, "The slope in the middle.")),
        offset(op.Attr("offset", 0.5, "The value at 0.")) {}
  LODFLOW_FORMULA Y(T x) const { return Min(Max(x * T(slope) + T(offset), T(0)), T(1)); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const {
    return Select(y > T(0), Select(y < T(1), dy * T(slope), T(0)), T(0));
  }
  double slope;
  double offset;
};
LODFLOW_ACTIVATION(hard_sigmoid, HardSigmoid, "x × slope + offset, clamped to [0, 1].");

struct BoundedRelu : Arithmetic {
  explicit BoundedRelu(Operator& op)
      : low(op.Attr("t_min", 0.0, "The lower bound.")),
        high(op.Attr("t_max", 24.0, "The upper bound.")) {}
  LODFLOW_FORMULA Y(T x) const { return Min(Max(x, T(low)), T(high)); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    return Select(x > T(low), Select(x < T(high), dy, T(0)), T(0));
  }
  double low;
  double high;
};
LODFLOW_ACTIVATION(brelu, BoundedRelu, "x, clamped to [t_min, t_max].");

// Fluid's gradient gets only y, so it passes for y within the threshold, and not for x within it.
struct SoftRelu {
  explicit SoftRelu(Operator& op) : threshold(op.Attr("threshold", 40.0, "The bound on |x|.")) {}
  LODFLOW_FORMULA Y(T x) const {
    const T z = Min(Max(x, T(-threshold)), T(threshold));
    return Max(z, T(0)) + Log1p(Exp(-Abs(z)));
  }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const {
    return Select(y < T(threshold), dy * -NegativeExpLessOne(-y), T(0));
  }
  double threshold;
};
LODFLOW_ACTIVATION(soft_relu, SoftRelu, "log(1 + exp(x)), with x first clamped to ±threshold.");

struct LogSigmoid {
  LODFLOW_FORMULA Y(T x) const { return Min(x, T(0)) - Log1p(Exp(-Abs(x))); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return MultiplyNoNan(dy, Sigmoid(-x)); }
};
LODFLOW_ACTIVATION(logsigmoid, LogSigmoid, "log(sigmoid(x)), which stays finite.");

struct TanhShrink {
  LODFLOW_FORMULA Y(T x) const { return x - Tanh(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    const T t = Tanh(x);
    return MultiplyNoNan(dy, t * t);
  }
};
LODFLOW_ACTIVATION(tanh_shrink, TanhShrink, "x - tanh(x).");

struct ScaledTanh {
  explicit ScaledTanh(Operator& op)
      : a(op.Attr("scale_a", 0.67, "The factor inside.")),
        b(op.Attr("scale_b", 1.7159, "The factor outside.")) {}
  LODFLOW_FORMULA Y(T x) const { return T(b) * Tanh(T(a) * x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    const T t = Tanh(T(a) * x);
    return MultiplyNoNan(dy, T(a * b) * (T(1) - t * t));
  }
  double a;
  double b;
};
LODFLOW_ACTIVATION(stanh, ScaledTanh, "scale_b × tanh(scale_a × x).");

struct ErrorFunction {
  LODFLOW_FORMULA Y(T x) const { return Erf(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    return MultiplyNoNan(dy, T(2 * std::numbers::inv_sqrtpi) * Exp(-x * x));
  }
};
LODFLOW_ACTIVATION(erf, ErrorFunction, "The error function.");

// y = x Φ(x). The approximation is Φ(x) = (1 + tanh(u)) / 2 = sigmoid(2u), u = k (x + c x³).
struct Gelu {
  static constexpr double kK = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  static constexpr double kC = 0.044715;

  explicit Gelu(Operator& op)
      : approximate(op.Attr("approximate", false, "Whether to use the tanh form.")) {}
  LODFLOW_FORMULA Phi(T x) const {
    if (approximate) return Sigmoid(T(2 * kK) * x * (T(1) + T(kC) * x * x));
    return T(0.5) + T(0.5) * Erf(x * T(std::numbers::sqrt2 / 2));
  }
  LODFLOW_FORMULA Y(T x) const { return x * Phi(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    const T phi = Phi(x);
    if (!approximate) return MultiplyNoNan(dy, phi + x * T(kK / 2) * Exp(T(-0.5) * x * x));
    const T bend = x * phi * (T(1) - phi) * T(2 * kK);
    return MultiplyNoNan(dy, phi + bend + bend * x * x * T(3 * kC));
  }
  // Writes y, or dx if there is a `dy`. The build for the GPU never calls it.
  [[maybe_unused]] bool TrySimd(int threads, const float* x, const float* dy, float* out,
                                int64_t count) const {
    if (approximate) return false;
    if (dy == nullptr) {
      simd::Gelu(threads, x, out, count);
    } else {
      simd::GeluGrad(threads, x, dy, out, count);
    }
    return true;
  }
  bool approximate;
};
LODFLOW_ACTIVATION(gelu, Gelu, "x times the standard normal distribution function of x.");

}  // namespace
}  // namespace lodflow
