#include <cmath>

#include "onnx/import/fusions.h"
#include "onnx/import/translation.h"

namespace lodflow::onnx::importing {
namespace {

auto OfOne(const char* type) {
  return [type](N n) { return Apply(type, n[0]); };
}
auto OfTwo(const char* type) {
  return [type](N n) { return Apply(type, n[0], n[1]); };
}
auto OfAll(Value (*combine)(const Value&, const Value&)) {
  return [combine](N n) {
    Value result = n[0];
    for (size_t i = 1; i < n.inputs().size(); ++i) result = combine(result, n[i]);
    return Cast(result, n[0].dtype());
  };
}

// The first fusion that applies to the two inputs, in either order.
Value Fused(N n, Value (*norm)(const Value&, const Value&),
            Value (*fold)(const Value&, const Value&)) {
  for (const int i : {0, 1}) {
    if (Value result = norm(n[i], n[1 - i])) return result;
    if (Value result = n[i] && n[1 - i] && n.IsOnlyUse(i) ? fold(n[i], n[1 - i]) : Value())
      return result;
  }
  return {};
}

Value Plus(const Value& x, const Value& y) { return x + y; }

Value TranslateAdd(N n) {
  const Value fused = Fused(n, NormEndingInSum, FoldTerm);
  return fused ? fused : n[0] + n[1];
}

Value TranslateMul(N n) {
  const Value fused = Fused(n, NormEndingInProduct, FoldFactor);
  return fused ? fused : n[0] * n[1];
}

Value TranslateDiv(N n) {
  const Value fused = NormEndingInQuotient(n[0], n[1]);
  return fused ? fused : n[0] / n[1];
}

Value TranslatePow(N n) {
  const Value x = n[0], y = n[1];
  if (y.numel() == 1 && y.rank() <= x.rank()) {
    if (y.IsAll(1)) return n[0];
    if (y.IsAll(2)) return x * x;
    if (y.IsAll(3)) return x * x * x;
    if (y.IsAll(0.5)) return Apply("sqrt", x);
  }
  const DataType type = IsFloat(x.dtype()) ? Widened(x).dtype() : DataType::kFloat64;
  return Cast(Apply("elementwise_pow", Cast(x, type), Cast(y, type)), x.dtype());
}

Value SignOf(const Value& x) {
  if (IsFloat(x.dtype())) return Apply("sign", x);
  return Cast(Like(x, 0) < x, x.dtype()) - Cast(x < 0, x.dtype());
}

Value TranslateMod(N n) {
  if (!n.Flag("fmod")) return Mod(n[0], n[1]);
  if (!IsFloat(n[0].dtype())) return Apply("elementwise_mod", n[0], n[1]);
  return SignOf(n[0]) * Mod(Abs(n[0]), Abs(n[1]));
}

// The model's own casts do round, so Widened must not look through them.
Value Rounded(const Value& x, DataType dtype) {
  Value::Facts facts = Cast(x, dtype).facts();
  if (dtype != x.dtype()) facts.source = nullptr;
  return Value(std::move(facts));
}

Value TranslateClip(N n) {
  Value x = n[0];
  if (const Value low = n.InputOr(1, "min")) x = Max(x, Cast(AsScalar(low), x.dtype()));
  if (const Value high = n.InputOr(2, "max")) x = Min(x, Cast(AsScalar(high), x.dtype()));
  return x;
}

Value TranslatePRelu(N n) {
  const Value x = n[0], slope = n[1];
  if (IsFloat(x.dtype()) && slope.is_constant() && slope.numel() == 1)
    return Apply("leaky_relu", x, {{"alpha", slope.reals()[0]}});
  return Max(x, Like(x, 0)) + Min(x, Like(x, 0)) * slope;
}

Value TranslateIsInf(N n) {
  const auto is = [&](const char* wanted, double infinity) {
    return Equal(n[0], Like(n[0], n.Flag(wanted, true) ? infinity : NAN));
  };
  return Apply("logical_or", is("detect_positive", HUGE_VAL), is("detect_negative", -HUGE_VAL));
}

Value TranslateShrink(N n) {
  const Value x = n[0];
  const double bound = n.Float("lambd", 0.5), bias = n.Float("bias", 0);
  return Where(x < -bound, x + bias, Where(Like(x, bound) < x, x - bias, Like(x, 0)));
}

Values TranslateDropout(N n) {
  Value y = n[0];
  if (n[2]) {
    const Value ratio = n[1] ? n[1] : Like(y, 0.5);
    const Value keeps_all =
        Apply("logical_or", Equal(n[2], Like(n[2], 0)), Equal(ratio, Like(ratio, 0)));
    if (keeps_all.IsAll(0)) throw Unsupported{"training_mode"};
    y = Checked(y, keeps_all, "lodflow does not have training_mode");
  }
  if (!n.Wants(1)) return {y};
  return {y, Full(Shape(y), n.opset() >= 10 ? DataType::kBool : y.dtype(), 1)};
}

Value Elu(const Value& x, double alpha) { return Apply("elu", x, {{"alpha", alpha}}); }

}  // namespace

Translations ElementwiseTranslations() {
  return {
      {"Abs", 1, "", [](N n) { return Abs(n[0]); }},
      {"Add", 2, "", TranslateAdd},
      {"And", 2, "", OfTwo("logical_and")},
      {"Atan", 1, "", OfOne("atan")},
      // Both attributes apply only to 8-bit floats.
      {"Cast", 1, "round_mode saturate to", [](N n) { return Rounded(n[0], n.Type("to")); }},
      {"CastLike", 2, "round_mode saturate", [](N n) { return Rounded(n[0], n[1].dtype()); }},
      {"Ceil", 1, "", OfOne("ceil")},
      {"Celu", 1, "alpha",
       [](N n) { return Elu(n[0] / n.Float("alpha", 1), 1) * n.Float("alpha", 1); }},
      {"Clip", 3, "max min", TranslateClip},
      {"Cos", 1, "", OfOne("cos")},
      {"Div", 2, "", TranslateDiv},
      {"Dropout", 3, "ratio seed", TranslateDropout},
      {"Elu", 1, "alpha", [](N n) { return Elu(n[0], n.Float("alpha", 1)); }},
      {"Equal", 2, "", OfTwo("equal")},
      {"Erf", 1, "", OfOne("erf")},
      {"Exp", 1, "", OfOne("exp")},
      {"Expm1", 1, "", OfOne("expm1")},
      {"Floor", 1, "", OfOne("floor")},
      {"Gelu", 1, "approximate",
       [](N n) {
         return Apply("gelu", n[0],
                      {{"approximate", n.Choice("approximate", {"none", "tanh"}) == "tanh"}});
       }},
      {"Greater", 2, "", OfTwo("greater_than")},
      {"GreaterOrEqual", 2, "", OfTwo("greater_equal")},
      {"HardSigmoid", 1, "alpha beta",
       [](N n) {
         return Apply("hard_sigmoid", n[0],
                      {{"slope", n.Float("alpha", 0.2)}, {"offset", n.Float("beta", 0.5)}});
       }},
      {"HardSwish", 1, "", OfOne("hard_swish")},
      {"Identity", 1, "", [](N n) { return Cast(n[0], n[0].dtype()); }},
      {"IsInf", 1, "detect_negative detect_positive", TranslateIsInf},
      {"IsNaN", 1, "", [](N n) { return Apply("not_equal", n[0], n[0]); }},
      {"LeakyRelu", 1, "alpha",
       [](N n) {
         return Apply("leaky_relu", n[0], {{"alpha", n.Float("alpha", 0.01)}});
       }},
      {"Less", 2, "", OfTwo("less_than")},
      {"LessOrEqual", 2, "", OfTwo("less_equal")},
      {"Log", 1, "", OfOne("log")},
      {"Log1p", 1, "", OfOne("log1p")},
      {"Max", Translation::kAny, "", OfAll(Max)},
      {"Mean", Translation::kAny, "",
       [](N n) { return OfAll(Plus)(n) / static_cast<double>(n.inputs().size()); }},
      {"Min", Translation::kAny, "", OfAll(Min)},
      {"Mish", 1, "", [](N n) { return n[0] * Apply("tanh", Apply("softplus", n[0])); }},
      {"Mod", 2, "fmod", TranslateMod},
      {"Mul", 2, "", TranslateMul},
      {"Neg", 1, "", [](N n) { return -n[0]; }},
      {"Not", 1, "", [](N n) { return Not(n[0]); }},
      {"Or", 2, "", OfTwo("logical_or")},
      {"PRelu", 2, "", TranslatePRelu},
      {"Pow", 2, "", TranslatePow},
      {"Reciprocal", 1, "", OfOne("reciprocal")},
      {"Relu", 1, "", [](N n) { return Max(n[0], Like(n[0], 0)); }},
      {"Round", 1, "", OfOne("rint")},
      {"Selu", 1, "alpha gamma",
       [](N n) { return Elu(n[0], n.Float("alpha", 1.67326319)) * n.Float("gamma", 1.05070102); }},
      {"Shrink", 1, "bias lambd", TranslateShrink},
      {"Sigmoid", 1, "", OfOne("sigmoid")},
      {"Sign", 1, "", [](N n) { return SignOf(n[0]); }},
      {"Sin", 1, "", OfOne("sin")},
      {"Softplus", 1, "", OfOne("softplus")},
      {"Softsign", 1, "", OfOne("softsign")},
      {"Sqrt", 1, "", OfOne("sqrt")},
      {"Sub", 2, "", [](N n) { return n[0] - n[1]; }},
      {"Sum", Translation::kAny, "", OfAll(Plus)},
      {"Swish", 1, "alpha",
       [](N n) {
         return Apply("swish", n[0], {{"beta", n.Float("alpha", 1)}});
       }},
      {"Tan", 1, "", [](N n) { return Apply("sin", n[0]) / Apply("cos", n[0]); }},
      {"Tanh", 1, "", OfOne("tanh")},
      {"ThresholdedRelu", 1, "alpha",
       [](N n) { return Where(Like(n[0], n.Float("alpha", 1)) < n[0], n[0], Like(n[0], 0)); }},
      {"Where", 3, "", [](N n) { return Where(n[0], n[1], n[2]); }},
      {"Xor", 2, "", OfTwo("logical_xor")},
  };
}

}  // namespace lodflow::onnx::importing
