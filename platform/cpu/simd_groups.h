// Functions that work in place on a group of vectors, which take each stage together. The processor
// would otherwise mostly wait for one's results. An element gets the same bits in any group, and
// the polynomials are minimax fits. It is included like simd_math.h.
#if defined(LODFLOW_SIMD_GROUPS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LODFLOW_SIMD_GROUPS_H
#undef LODFLOW_SIMD_GROUPS_H
#else
#define LODFLOW_SIMD_GROUPS_H
#endif

#include <hwy/highway.h>

#include <numbers>

#include "platform/cpu/simd_math.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {

HWY_INLINE auto BitsOf(V x) { return hn::BitCast(hn::RebindToSigned<Tag>(), x); }

// The coefficients start with that of the highest power.
template <int kCount, int kTerms>
HWY_INLINE void Polynomials(V (&x)[kCount], const float (&coefficients)[kTerms]) {
  V sum[kCount];
  for (V& each : sum) each = Splat(coefficients[0]);
  HWY_UNROLL(16)
  for (int i = 1; i < kTerms; ++i) {
    for (int k = 0; k < kCount; ++k) sum[k] = hn::MulAdd(sum[k], x[k], Splat(coefficients[i]));
  }
  for (int k = 0; k < kCount; ++k) x[k] = sum[k];
}

// 2^x, for x from -127, which gives 0, to 127.
template <int kCount>
HWY_INLINE void Exp2(V (&x)[kCount]) {
  constexpr float kSeries[] = {0.000153264613F,
                               0.00133908063F,
                               0.00961850584F,
                               0.0555035993F,
                               0.240226477F,
                               0.693147182F,
                               1};
  const V rounder = Splat(0x1.8p23F + 127);
  V rounded[kCount];
  for (int k = 0; k < kCount; ++k) rounded[k] = hn::Add(x[k], rounder);
  for (int k = 0; k < kCount; ++k) x[k] = hn::Sub(x[k], hn::Sub(rounded[k], rounder));
  Polynomials(x, kSeries);
  for (int k = 0; k < kCount; ++k)
    x[k] = hn::Mul(x[k], hn::BitCast(kTag, hn::ShiftLeft<23>(BitsOf(rounded[k]))));
}

// For x from -87 to 87.
template <int kCount>
HWY_INLINE void ModerateExp(V (&x)[kCount]) {
  constexpr float kSeries[] = {
      0.00138145406F, 0.00836874545F, 0.041668389F, 0.166665211F, 0.49999994F, 1, 1};
  constexpr float kLn2High = 0x1.62e4p-1F, kRounder = 0x1.8p23F;
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  V rounded[kCount];
  for (int k = 0; k < kCount; ++k)
    rounded[k] = hn::MulAdd(x[k], Splat(std::numbers::log2e_v<float>), Splat(kRounder));
  for (int k = 0; k < kCount; ++k) {
    const V n = hn::Sub(rounded[k], Splat(kRounder));
    x[k] = hn::NegMulAdd(n, Splat(kLn2Low), hn::NegMulAdd(n, Splat(kLn2High), x[k]));
  }
  Polynomials(x, kSeries);
  for (int k = 0; k < kCount; ++k)
    x[k] = hn::BitCast(kTag, hn::Add(BitsOf(x[k]), hn::ShiftLeft<23>(BitsOf(rounded[k]))));
}

template <int kCount>
HWY_INLINE void Exp(V (&x)[kCount]) {
  // As integers, the sizes of NaNs are the largest.
  auto size = BitsOf(hn::Abs(x[0]));
  for (int k = 1; k < kCount; ++k) size = hn::Max(size, BitsOf(hn::Abs(x[k])));
  if (HWY_LIKELY(hn::AllTrue(kTag, hn::Lt(hn::BitCast(kTag, size), Splat(87)))))
    return ModerateExp(x);
  HWY_UNROLL(4)
  for (V& each : x) {
    V moderate[] = {each};
    ModerateExp(moderate);
    each = hn::IfThenElse(hn::Lt(hn::Abs(each), Splat(87)), moderate[0], VectorExp(each));
  }
}

// The standard normal distribution function, to an absolute accuracy. Φ(-|x|) = 2^P(|x|), which
// from 6 on is below 10⁻⁹ and counts as 0.
template <int kCount>
HWY_INLINE void Phi(V (&x)[kCount]) {
  constexpr float kP[] = {-1.59121839e-06F, 2.53141679e-05F, -0.000123846083F,
                          -0.000275074883F, 0.00722505292F,  -0.0525928177F,
                          -0.459182203F,    -1.15110743F,    -1};
  V tail[kCount];
  for (int k = 0; k < kCount; ++k) tail[k] = hn::Abs(x[k]);
  Polynomials(tail, kP);
  Exp2(tail);
  for (int k = 0; k < kCount; ++k) {
    const V near = hn::IfThenZeroElse(hn::Ge(hn::Abs(x[k]), Splat(6)), tail[k]);
    x[k] = hn::IfThenElse(hn::Lt(x[k], Splat(0)), near, hn::Sub(Splat(1), near));
  }
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
