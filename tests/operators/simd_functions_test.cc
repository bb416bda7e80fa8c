// The CPU's vector functions against the C library in double, on each instruction set.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>
#include <vector>

#include "platform/expression.h"
#include "tests/support/dice.h"
#include "tests/support/simd_targets.h"

namespace lodflow::test {
namespace {

using Floats = std::vector<float>;
using Limits = std::numeric_limits<float>;

// Each with its two neighbours, and with both signs.
Floats Around(const Floats& centers) {
  Floats values;
  for (const float center : centers) {
    for (const float x : {std::nextafter(center, 0.0F), center, std::nextafter(center, INFINITY)}) {
      values.insert(values.end(), {x, -x});
    }
  }
  return values;
}

Floats Specials() {
  return Around({0,       Limits::min(), 1e-20F,   0.5F,     1,       1.5F,    2,       2.5F,
                 3,       127,           150,      0x1p13F,  0x1p19F, 0x1p22F, 0x1p23F, 0x1p24F,
                 0x1p31F, 1e20F,         0x1p127F, INFINITY, NAN});
}

float Uniform(Dice& dice, double limit) {
  return static_cast<float>(dice.Between(-(1 << 30), 1 << 30) * limit / (1 << 30));
}
float AnyFloat(Dice& dice) {
  return std::bit_cast<float>(static_cast<uint32_t>(dice.Between(0, UINT32_MAX)));
}

Floats Samples() {
  Floats values = Specials();
  Dice dice(1);
  for (int i = 0; i < 1000; ++i) {
    const auto near_an_axis =
        static_cast<float>(dice.Between(1, 1 << i % 22) * std::numbers::pi / 2);
    values.insert(values.end(),
                  {AnyFloat(dice), Uniform(dice, 1), Uniform(dice, 20), near_an_axis});
  }
  return values;
}

Floats Evaluate(const Expression& expression, const Floats& x, const Floats& y, size_t first = 0) {
  Floats z(x.size() - first);
  const std::array<const float*, 2> inputs = {x.data() + first, y.data() + first};
  expression.Evaluate(inputs.data(), std::array{z.data()}.data(), std::ssize(z));
  return z;
}

// The error in units of the last place. It is infinite for a wrong sign, NaN or infinity.
double Ulps(float found, double exact) {
  if (std::isnan(found) || std::isnan(exact)) {
    return std::isnan(found) && std::isnan(exact) ? 0 : INFINITY;
  }
  if (std::signbit(found) != std::signbit(exact)) return INFINITY;
  if (std::abs(exact) >= 0x1p128) return std::isinf(found) ? 0 : INFINITY;
  if (exact == 0) return found == 0 ? 0 : INFINITY;
  const double size = std::min<double>(std::abs(found), 0x1p128);
  return std::abs(size - std::abs(exact)) / std::ldexp(1, std::max(std::ilogb(exact), -126) - 23);
}

template <class Formula>
void ExpectWithin(double ulps, const Floats& x, const Floats& y, const Formula& formula) {
  const Expression expression(formula(Symbol::Input(0), Symbol::Input(1)));
  OnEachSimdTarget([&] {
    const Floats z = Evaluate(expression, x, y);
    const Floats moved = Evaluate(expression, x, y, 3);
    for (size_t i = 0; i < z.size(); ++i) {
      ASSERT_LE(Ulps(z[i], formula(double{x[i]}, double{y[i]})), ulps)
          << z[i] << " at " << std::hexfloat << x[i] << ", " << y[i];
      if (i < 3 || std::isnan(z[i])) continue;
      ASSERT_EQ(std::bit_cast<uint32_t>(moved[i - 3]), std::bit_cast<uint32_t>(z[i])) << x[i];
    }
  });
}

template <class Formula>
void ExpectWithin(double ulps, const Formula& formula) {
  const Floats x = Samples();
  ExpectWithin(ulps, x, x, [&](const auto& a, const auto& /*b*/) { return formula(a); });
}

const auto kPower = [](const auto& x, const auto& y) { return Pow(x, y); };

TEST(SimdFunctions, RoundingIsExact) {
  ExpectWithin(0, [](const auto& x) { return Floor(x); });
  ExpectWithin(0, [](const auto& x) { return Ceil(x); });
  ExpectWithin(0, [](const auto& x) { return Rint(x); });
  ExpectWithin(0, [](const auto& x) { return Round(x); });
}

TEST(SimdFunctions, TrigonometryHoldsForAnyAngle) {
  ExpectWithin(3, [](const auto& x) { return Sin(x); });
  ExpectWithin(3, [](const auto& x) { return Cos(x); });
  ExpectWithin(3, [](const auto& x) { return Atan(x); });
}

TEST(SimdFunctions, ExponentialsAndLogarithmsHoldEverywhere) {
  ExpectWithin(2, [](const auto& x) { return Exp(x); });
  const Floats ends = {-87.33654F, -87.3F, -87, 88, 88.4F, 88.72283F, 88.72284F, 89};
  ExpectWithin(2, ends, ends, [](const auto& x, const auto& /*y*/) { return Exp(x); });
  ExpectWithin(2, [](const auto& x) { return Log(x); });
  ExpectWithin(2, [](const auto& x) { return Log1p(x); });
}

TEST(SimdFunctions, TheNormalDistributionIsFoundInAFormula) {
  const Symbol erf = Erf(Symbol::Input(0)), phi = Symbol(0.5) + Symbol(0.5) * erf;
  const Floats x = Samples();
  OnEachSimdTarget([&] {
    const Floats alone = Evaluate(Expression(phi), x, x);
    const Floats with_erf = Evaluate(Expression(phi - erf), x, x);
    for (size_t i = 0; i < x.size(); ++i) {
      ASSERT_EQ(std::isnan(alone[i]), std::isnan(x[i]));
      if (std::isnan(x[i])) continue;
      ASSERT_NEAR(alone[i], std::erfc(-double{x[i]}) / 2, 1.5e-7) << x[i];
      ASSERT_NEAR(with_erf[i], std::erfc(double{x[i]}) / 2, 3e-7) << x[i];
    }
  });
}

TEST(SimdFunctions, PowHasTheSpecialCasesOfC) {
  Floats x;
  Floats y;
  const Floats specials = Specials();
  for (const float base : specials) {
    x.insert(x.end(), specials.size(), base);
    y.insert(y.end(), specials.begin(), specials.end());
  }
  ExpectWithin(1, x, y, kPower);
}

TEST(SimdFunctions, PowIsAccurateUpToOverflow) {
  Dice dice(2);
  const Floats x = Samples();
  Floats y(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    y[i] = Uniform(dice, 160) / std::log2(std::abs(x[i]));
    if (dice.OneIn(2)) y[i] = std::round(y[i]);
  }
  ExpectWithin(1, x, y, kPower);
}

TEST(SimdFunctions, SmallWholePowersAreExact) {
  ExpectWithin(0, {3, -3, 10, 7, 0.5F, 81, -2}, {2, 5, 7, 8, -20, 0.25F, 127}, kPower);
}

TEST(SimdFunctions, ConstantExponentsKeepTheSpecialCases) {
  for (const double exponent : {0.0, 1.0, 2.0, 3.0, 4.0, 0.5, -0.5, -1.0, -2.0, -3.0, 1.75}) {
    SCOPED_TRACE(exponent);
    ExpectWithin(2.5, [&]<class T>(const T& x) { return Pow(x, T(exponent)); });
  }
}

}  // namespace
}  // namespace lodflow::test
