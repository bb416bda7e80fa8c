// Elementary functions of one tensor.
#include "operators/math/unary.h"

namespace lodflow {
namespace {

struct Exponential {
  LODFLOW_FORMULA Y(T x) const { return Exp(x); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const { return dy * y; }
};
LODFLOW_ACTIVATION(exp, Exponential, "e to the power x.");

struct Logarithm {
  LODFLOW_FORMULA Y(T x) const { return Log(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return dy / x; }
};
LODFLOW_ACTIVATION(log, Logarithm, "The natural logarithm.");

struct SquareRoot {
  LODFLOW_FORMULA Y(T x) const { return Sqrt(x); }
  LODFLOW_FORMULA Dx(T /*x*/, T y, T dy) const { return T(0.5) * dy / y; }
};
LODFLOW_ACTIVATION(sqrt, SquareRoot, "The square root.");

struct Absolute {
  LODFLOW_FORMULA Y(T x) const { return Abs(x); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    return Select(x > T(0), dy, Select(x < T(0), -dy, T(0)));
  }
};
LODFLOW_ACTIVATION(abs, Absolute, "|x|. The slope at 0 is 0.");

struct Square {
  LODFLOW_FORMULA Y(T x) const { return x * x; }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return T(2) * x * dy; }
};
LODFLOW_ACTIVATION(square, Square, "x².");

struct Power {
  explicit Power(Operator& op) : factor(op.Attr("factor", 1.0, "The exponent.")) {}
  LODFLOW_FORMULA Y(T x) const { return Pow(x, T(factor)); }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const {
    return dy * T(factor) * Pow(x, T(factor == 0 ? 0 : factor - 1));
  }
  double factor;
};
LODFLOW_ACTIVATION(pow, Power, "x to the power `factor`.");

struct Scale {
  explicit Scale(Operator& op)
      : scale(op.Attr("scale", 1.0, "The factor.")),
        bias(op.Attr("bias", 0.0, "The offset.")),
        bias_after(op.Attr("bias_after_scale", true, "Whether the offset is added last.")) {}
  LODFLOW_FORMULA Y(T x) const {
    if (bias == 0) return T(scale) * x;
    return bias_after ? T(scale) * x + T(bias) : T(scale) * (x + T(bias));
  }
  bool KeepsZeros() const { return bias == 0; }
  double scale;
  double bias;
  bool bias_after;
};

void ScaleGradient(GradientMaker& g) {
  OpDesc op = {
      "scale", {{"X", g.OutputGradient("Out")}}, {{"Out", g.InputGradient("X")}}, g.attrs()};
  op.SetAttr("bias", 0.0);
  g.Add(op);
}

LODFLOW_OPERATOR(scale, Unary<Scale>, ScaleGradient,
                 "scale × x + bias, or scale × (x + bias). For an integer X, both constants are "
                 "first rounded towards zero.");
LODFLOW_KERNELS(scale, Unary<Scale>, LODFLOW_NUMBER_TYPES);

}  // namespace
}  // namespace lodflow
