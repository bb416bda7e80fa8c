// Elementary functions of float32 vectors. A file that uses Highway's foreach_target.h includes
// this after it, and so once for each instruction set.
#if defined(LODFLOW_SIMD_MATH_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LODFLOW_SIMD_MATH_H
#undef LODFLOW_SIMD_MATH_H
#else
#define LODFLOW_SIMD_MATH_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <limits>
#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::CappedTag<float, 16>;
using V = hn::Vec<Tag>;
constexpr Tag kTag;
constexpr int kLanes = static_cast<int>(hn::MaxLanes(Tag()));
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE V Splat(float value) { return hn::Set(kTag, value); }
HWY_INLINE V KeepNan(V x, V y) { return hn::IfThenElse(hn::Eq(x, x), y, x); }
HWY_INLINE V Square(V x) { return hn::Mul(x, x); }

// See MultiplyNoNan in platform/expression.h.
HWY_INLINE V MulNoNan(V a, V b) { return hn::Mul(a, hn::IfThenZeroElse(hn::Eq(a, Splat(0)), b)); }

// Highway's functions cover a finite range. These give the C library's results beyond it.

// exp(x) = scale × (1 + rest), for x from -87 to 89. Highway's exponential takes twice as many
// instructions, for subnormal results that would be flushed to zero.
struct Exponential {
  V scale;
  V rest;
};

HWY_INLINE Exponential ExponentialOf(V x) {
  // Adding this rounds to a whole number, and leaves it in the lowest bits with a float's bias.
  const V rounder = Splat(0x1.8p23F + 127);
  const V rounded = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), rounder);
  const V n = hn::Sub(rounded, rounder);
  constexpr float kLn2High = 0x1.62e4p-1F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const V r = hn::NegMulAdd(n, Splat(kLn2Low), hn::NegMulAdd(n, Splat(kLn2High), x));
  const V square = hn::Mul(r, r);
  const auto pair = [&](float a, float b)
                        HWY_ATTR { return hn::MulAdd(r, Splat(1 / b), Splat(1 / a)); };
  const V series =
      hn::MulAdd(square, hn::MulAdd(square, pair(720, 5040), pair(24, 120)), pair(2, 6));
  const auto bits = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<Tag>(), rounded));
  return {hn::BitCast(kTag, bits), hn::MulAdd(square, series, r)};
}

// Adding the exponents works up to the largest float, where the scale itself is infinite.
HWY_INLINE V VectorExp(V x) {
  constexpr float kLeast = -87.33654F, kTooLarge = 88.72284F;
  const Exponential e = ExponentialOf(x);
  const auto bits = [](V v) HWY_ATTR { return hn::BitCast(hn::RebindToSigned<Tag>(), v); };
  const auto exponent = hn::Sub(bits(e.scale), bits(Splat(1)));
  const V y = hn::BitCast(kTag, hn::Add(bits(hn::Add(e.rest, Splat(1))), exponent));
  const V bounded = hn::IfThenElse(hn::Lt(x, Splat(kTooLarge)), y, hn::Add(x, Splat(kInfinity)));
  return hn::IfThenZeroElse(hn::Lt(x, Splat(kLeast)), bounded);
}

HWY_INLINE V VectorTanh(V x) {
  const Exponential e = ExponentialOf(hn::Min(hn::Abs(hn::Add(x, x)), Splat(40)));
  const V less_one = hn::MulAdd(e.scale, e.rest, hn::Sub(e.scale, Splat(1)));
  return KeepNan(x, hn::CopySignToAbs(hn::Div(less_one, hn::Add(less_one, Splat(2))), x));
}

HWY_INLINE V VectorSigmoid(V x) {
  const Exponential e = ExponentialOf(hn::Clamp(hn::Neg(x), Splat(-87), Splat(89)));
  return KeepNan(x, hn::Div(Splat(1), hn::MulAdd(e.scale, hn::Add(e.rest, Splat(1)), Splat(1))));
}

HWY_INLINE V VectorLog(V x) {
  V y = hn::IfThenElse(hn::Lt(x, Splat(kInfinity)), hn::Log(kTag, x), x);
  y = hn::IfThenElse(hn::Eq(x, Splat(0)), Splat(-kInfinity), y);
  return hn::IfThenElse(hn::Lt(x, Splat(0)), Splat(std::numeric_limits<float>::quiet_NaN()), y);
}

// The coefficients start with that of the highest power.
template <int kCount>
HWY_INLINE V Polynomial(V x, const float (&coefficients)[kCount]) {
  V sum = Splat(coefficients[0]);
  for (int i = 1; i < kCount; ++i) sum = hn::MulAdd(sum, x, Splat(coefficients[i]));
  return sum;
}

// Below 1 it is x + x P(x²), and from there 1 - exp(Q(x - 1)). Both are minimax fits.
HWY_INLINE V VectorErf(V x) {
  constexpr float kP[] = {7.88912002e-05F, -0.000802084163F, 0.00518953567F, -0.0268544443F,
                          0.112836003F,    -0.37612626F,     0.128379166F};
  constexpr float kQ[] = {0.000185575438F, -0.00182616862F, 0.00989089906F, -0.0415006913F,
                          -0.84311831F,    -2.6389668F,     -1.84960556F};
  const V size = hn::Min(hn::Abs(x), Splat(4));
  const Exponential rest = ExponentialOf(Polynomial(hn::Sub(size, Splat(1)), kQ));
  const V large = hn::Sub(Splat(1), hn::MulAdd(rest.scale, rest.rest, rest.scale));
  const V small = hn::MulAdd(size, Polynomial(hn::Mul(size, size), kP), size);
  return KeepNan(x, hn::CopySignToAbs(hn::IfThenElse(hn::Lt(size, Splat(1)), small, large), x));
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
