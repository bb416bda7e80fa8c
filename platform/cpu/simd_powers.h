// log1p and pow of float32 vectors, with the C library's special cases. It is included like
// simd_math.h.
#if defined(LODFLOW_SIMD_POWERS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LODFLOW_SIMD_POWERS_H
#undef LODFLOW_SIMD_POWERS_H
#else
#define LODFLOW_SIMD_POWERS_H
#endif

#include <hwy/highway.h>

#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <numbers>

#include "platform/cpu/simd_math.h"
#include "platform/cpu/simd_periodic.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {

using IntTag = hn::RebindToSigned<Tag>;
using Ints = hn::Vec<IntTag>;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// The k for which x / 2^k lies between √½ and √2, for a positive normal x.
HWY_INLINE Ints ExponentOf(V x) {
  constexpr auto kRootOfHalf = std::bit_cast<int32_t>(std::numbers::sqrt2_v<float> / 2);
  return hn::ShiftRight<23>(hn::Sub(hn::BitCast(IntTag(), x), hn::Set(IntTag(), kRootOfHalf)));
}

// x / 2^k, if both it and x are normal.
HWY_INLINE V ScaledDown(V x, Ints k) {
  return hn::BitCast(kTag, hn::Sub(hn::BitCast(IntTag(), x), hn::ShiftLeft<23>(k)));
}

// With 1 + x = 2^k (1 + f), it is k ln 2 + f + f² P(f), where P is a minimax fit. f comes from x
// itself, since the sum has lost its last bits.
HWY_INLINE V VectorLog1p(V x) {
  constexpr float kP[] = {-0.0762317032F, 0.129147291F,  -0.132475004F, 0.141805962F, -0.166084304F,
                          0.200020134F,   -0.250016093F, 0.333333254F,  -0.499999881F};
  const Ints k = ExponentOf(hn::Add(x, Splat(1)));
  const V unit = ScaledDown(Splat(1), hn::Min(k, hn::Set(IntTag(), 126)));
  const V f = hn::Add(ScaledDown(x, k), hn::Sub(unit, Splat(1)));
  V y = hn::MulAdd(hn::Mul(f, f), Polynomial(f, kP), f);
  y = hn::CopySign(hn::MulAdd(hn::ConvertTo(kTag, k), Splat(std::numbers::ln2_v<float>), y), x);
  const auto usual = hn::And(hn::Gt(x, Splat(-1)), hn::Lt(x, Splat(kInfinity)));
  if (HWY_LIKELY(hn::AllTrue(kTag, usual))) return y;
  y = hn::IfThenElse(hn::Eq(x, Splat(-1)), Splat(-kInfinity), hn::IfThenElse(usual, y, x));
  return hn::IfThenElse(hn::Lt(x, Splat(-1)), Splat(kNan), y);
}

// Taylor series, highest power first: log₂((1 + s) / (1 - s)) / s in s², and 2^r in r.
constexpr auto kLog2Series = [] {
  std::array<double, 6> series = {};
  for (int i = 0; i < 6; ++i) series[5 - i] = 2 * std::numbers::log2e / (2 * i + 1);
  return series;
}();
constexpr auto kExp2Series = [] {
  std::array<double, 9> series = {};
  series[8] = 1;
  for (int i = 1; i < 9; ++i) series[8 - i] = series[9 - i] * std::numbers::ln2 / i;
  return series;
}();

// x^y = 2^(y log₂ x), for x ≥ 0. Rounding that exponent to a float would cost up to 100 ulp, so it
// is computed in double. Powers that a float can hold exactly then come out exactly, too.
HWY_INLINE V PowerOfPositive(V x, V y) {
  const auto subnormal = hn::Lt(x, Splat(std::numeric_limits<float>::min()));
  const V normal = hn::IfThenElse(subnormal, hn::Mul(x, Splat(0x1p24F)), x);
  const Ints exponent = ExponentOf(normal);
  V k = hn::Sub(hn::ConvertTo(kTag, exponent), hn::IfThenElseZero(subnormal, Splat(24)));
  k = hn::IfThenElse(hn::Eq(x, Splat(0)), Splat(-kInfinity), k);
  k = hn::IfThenElse(hn::Lt(x, Splat(kInfinity)), k, x);

  // The halves of a vector pass through memory, since the scalar target has none.
  float mantissas[kLanes];
  float exponents[kLanes];
  float factors[kLanes];
  hn::StoreU(ScaledDown(normal, exponent), kTag, mantissas);
  hn::StoreU(k, kTag, exponents);
  hn::StoreU(y, kTag, factors);
  constexpr hn::CappedTag<double, (kLanes + 1) / 2> kWide;
  constexpr hn::Rebind<float, decltype(kWide)> kHalf;
  const auto wide = [&](double value) HWY_ATTR { return hn::Set(kWide, value); };
  const auto sum = [&](auto at, const auto& series) HWY_ATTR {
    auto total = wide(series[0]);
    for (size_t i = 1; i < series.size(); ++i) total = hn::MulAdd(total, at, wide(series[i]));
    return total;
  };
  for (int i = 0; i < kLanes; i += (kLanes + 1) / 2) {
    const auto load = [&](const float* from)
                          HWY_ATTR { return hn::PromoteTo(kWide, hn::LoadU(kHalf, from + i)); };
    const auto m = load(mantissas);
    const auto s = hn::Div(hn::Sub(m, wide(1)), hn::Add(m, wide(1)));
    const auto log2 = hn::MulAdd(s, sum(hn::Mul(s, s), kLog2Series), load(exponents));
    const auto t = hn::Clamp(hn::Mul(load(factors), log2), wide(-200), wide(200));
    const auto n = hn::Sub(hn::Add(t, wide(0x1.8p52)), wide(0x1.8p52));
    hn::StoreU(hn::DemoteTo(kHalf, sum(hn::Sub(t, n), kExp2Series)), kHalf, mantissas + i);
    hn::StoreU(hn::DemoteTo(kHalf, n), kHalf, exponents + i);
  }

  // 2^n may not be a float, but its two factors are.
  const Ints n = hn::ConvertTo(IntTag(), hn::Neg(hn::LoadU(kTag, exponents)));
  const Ints half = hn::ShiftRight<1>(n);
  return hn::Mul(ScaledDown(hn::LoadU(kTag, mantissas), half),
                 ScaledDown(Splat(1), hn::Sub(n, half)));
}

HWY_INLINE V VectorPow(V x, V y) {
  const V size = hn::Abs(x);
  V z = KeepNan(x, KeepNan(y, PowerOfPositive(size, y)));
  z = hn::IfThenElse(hn::Or(hn::Eq(size, Splat(1)), hn::Eq(y, Splat(0))), Splat(1), z);
  const V half = hn::Mul(y, Splat(0.5F));
  const auto whole = hn::Eq(VectorRint(y), y);
  const auto odd = hn::AndNot(hn::Eq(VectorRint(half), half), whole);
  const auto negative = hn::And(hn::Lt(x, Splat(0)), hn::Gt(x, Splat(-kInfinity)));
  z = hn::IfThenElse(odd, hn::CopySign(z, x), z);
  return hn::IfThenElse(hn::AndNot(whole, negative), Splat(kNan), z);
}

// x^0.5. Unlike a square root, it is +0 at -0 and +∞ at -∞.
HWY_INLINE V HalfPower(V x) {
  return hn::IfThenElse(hn::Eq(x, Splat(-kInfinity)), Splat(kInfinity), hn::Abs(hn::Sqrt(x)));
}

// The usual exponents, and those of their derivatives, need no logarithm. For one of those, this
// calls `visit` with the function, and returns true.
template <class Visit>
HWY_INLINE bool VisitUsualPower(float exponent, const Visit& visit) {
#define LODFLOW_POWER(number, value) \
  if (exponent == number) return visit([](V x) HWY_ATTR { return value; }), true
  LODFLOW_POWER(1, x);
  LODFLOW_POWER(2, Square(x));
  LODFLOW_POWER(3, hn::Mul(Square(x), x));
  LODFLOW_POWER(0.5F, HalfPower(x));
  LODFLOW_POWER(-0.5F, hn::Div(Splat(1), HalfPower(x)));
  LODFLOW_POWER(-1, hn::Div(Splat(1), x));
  // The power of x itself could overflow, or be flushed to zero, where the result fits.
  LODFLOW_POWER(-2, Square(hn::Div(Splat(1), x)));
  LODFLOW_POWER(-3, hn::Div(hn::Div(hn::Div(Splat(1), x), x), x));
#undef LODFLOW_POWER
  return false;
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
