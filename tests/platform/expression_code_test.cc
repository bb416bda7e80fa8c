#include "platform/codegen/expression_code.h"

#include "compiler/analysis/formulas_of.h"
#include "operators/common/internal.h"
#include "operators/math/unary.h"
#include "tests/support/environment.h"

namespace lodflow::test {
namespace {

const std::vector<std::string> kInputs = {"a", "b"};

Expression Example() {
  const Symbol a = Symbol::Input(0);
  const Symbol t = Tanh(Symbol::Input(1) * Symbol(0.1));
  return Expression({Select(a < t, t, Symbol(-0.0)), Max(a, Symbol(HUGE_VAL))});
}

TEST(ExpressionCode, PrintsExactConstantsAndAssignsLast) {
  EXPECT_EQ(PrintStatements(Example(), kInputs, kInputs),
            "const T v0 = a;\n"
            "const T v1 = b;\n"
            "const T v2 = T(0x1.999999999999ap-4);\n"
            "const T v3 = v1 * v2;\n"
            "const T v4 = Tanh(v3);\n"
            "const T v5 = v0 < v4 ? T(1) : T(0);\n"
            "const T v6 = T(-0x0p+0);\n"
            "const T v7 = v5 != T(0) ? v4 : v6;\n"
            "const T v8 = T(__longlong_as_double(9218868437227405312LL));\n"
            "const T v9 = Max(v0, v8);\n"
            "a = v7;\n"
            "b = v9;\n");
}

TEST(ExpressionCode, DecodesOneAfterAnother) {
  std::vector<int64_t> words;
  Encode(Example(), words);
  const size_t first = words.size();
  Encode(Expression(Symbol::Input(7)), words);
  std::span<const int64_t> rest = words;
  EXPECT_EQ(PrintStatements(DecodeExpression(rest), kInputs, kInputs),
            PrintStatements(Example(), kInputs, kInputs));
  EXPECT_TRUE(DecodeExpression(rest).Is(7));
  EXPECT_TRUE(rest.empty());
  for (size_t size = 0; size < first; ++size) {
    rest = std::span(words).first(size);
    EXPECT_ERROR(DecodeExpression(rest), "ends early");
  }
}

// Registered from here, these count as a plug-in's. As internal ones, they need no case of their
// own.
struct Cube {
  LODFLOW_FORMULA Y(T x) const { return x * x * x; }
  LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return T(3) * x * x * dy; }
};
struct AlteredCube : Unary<Cube> {
  using Unary::Unary;
};
LODFLOW_INTERNAL_OPERATOR(cube, Unary<Cube>, PlainGradient, "x³.");
LODFLOW_INTERNAL_OPERATOR(altered_cube, AlteredCube, PlainGradient, "Perhaps not x³.");
LODFLOW_INTERNAL_OPERATOR(straight_cube, Unary<Cube>, IdentityGradient, "x³, with a slope of 1.");

TEST(FormulasOf, KnowsElementwiseOperatorsWithoutOverrides) {
  const auto derivatives = [](const std::string& type, const std::vector<Slot>& inputs) {
    const std::optional<Formulas> formulas = FormulasOf({type, inputs, {{"Out", {"z"}}}});
    return formulas ? std::ssize(formulas->derivatives) : -1;
  };
  const Slot x = {"X", {"x"}};
  const Slot y = {"Y", {"y"}};
  for (const char* type : {"tanh", "scale", "leaky_relu", "floor", "@cube"}) {
    EXPECT_EQ(derivatives(type, {x}), 1) << type;
  }
  EXPECT_EQ(derivatives("elementwise_div", {x, y}), 2);
  EXPECT_EQ(derivatives("sign", {x}), 0);
  EXPECT_EQ(derivatives("scale", {x, {"ScaleTensor", {}}}), 1);
  EXPECT_EQ(derivatives("scale", {x, {"ScaleTensor", {"s"}}}), -1);
  EXPECT_EQ(derivatives("elementwise_mod", {x, y}), -1);
  EXPECT_EQ(derivatives("mul", {x, y}), -1);
  EXPECT_EQ(derivatives("@altered_cube", {x}), -1);
  EXPECT_EQ(derivatives("@straight_cube", {x}), -1);
}

}  // namespace
}  // namespace lodflow::test
