// Rounding and trigonometry of float32 vectors. It is included like simd_math.h. The polynomials
// are minimax fits.
#if defined(LODFLOW_SIMD_PERIODIC_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LODFLOW_SIMD_PERIODIC_H
#undef LODFLOW_SIMD_PERIODIC_H
#else
#define LODFLOW_SIMD_PERIODIC_H
#endif

#include <hwy/highway.h>

#include <cmath>
#include <numbers>

#include "platform/cpu/simd_math.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {

// Where the processor cannot round, Highway loses the sign of a zero.
HWY_INLINE V VectorFloor(V x) { return hn::CopySign(hn::Floor(x), x); }
HWY_INLINE V VectorCeil(V x) { return hn::CopySign(hn::Ceil(x), x); }

// Adding 0.5 itself would round the float before it up to 1.
HWY_INLINE V VectorRound(V x) {
  return hn::CopySignToAbs(hn::Floor(hn::Add(hn::Abs(x), Splat(0x1.fffffep-2F))), x);
}

// Highway's scalar Round makes that mistake. From 2²³ on, floats have no fraction.
HWY_INLINE V VectorRint(V x) {
  if (HWY_TARGET <= HWY_SSE4) return hn::Round(x);
  const V size = hn::Abs(x);
  const V shift = hn::IfThenElseZero(hn::Lt(size, Splat(0x1p23F)), Splat(0x1p23F));
  return hn::CopySign(hn::Sub(hn::Add(size, shift), shift), x);
}

// π/2 in parts, for Cody-Waite reduction. Without a fused multiply-add they are short, so that
// their products with the number of quadrants are exact.
#if HWY_TARGET <= HWY_AVX2 || (HWY_TARGET == HWY_NEON && HWY_ARCH_ARM_A64)
constexpr float kHalfPiParts[] = {0x1.921fb6p0F, -0x1.777a5cp-25F, -0x1.ee59dap-50F};
constexpr float kLargestAngle = 0x1p19F;
#else
constexpr float kHalfPiParts[] = {0x1.92p0F, 0x1.fb4p-12F, 0x1.444p-24F, 0x1.68cp-39F,
                                  0x1.1a6264p-54F};
constexpr float kLargestAngle = 0x1p13F;
#endif

// The sine of x, or its cosine, for |x| up to kLargestAngle.
template <bool kCosine>
HWY_INLINE V Wave(V x) {
  constexpr float kSin[] = {-0.000194841166F, 0.00833192468F, -0.166666508F};
  constexpr float kCos[] = {2.43936502e-05F, -0.00138869591F, 0.0416666381F, -0.5F, 1};
  constexpr hn::RebindToSigned<Tag> kInts;
  // Adding this rounds, and leaves the quadrant in the lowest bits. A cosine is one quadrant on.
  const V rounder = Splat(0x1.8p23F + (kCosine ? 1 : 0));
  V r = hn::Abs(x);
  const V rounded = hn::MulAdd(r, Splat(2 * std::numbers::inv_pi_v<float>), rounder);
  const V n = hn::Sub(rounded, rounder);
  for (const float part : kHalfPiParts) r = hn::NegMulAdd(n, Splat(part), r);

  const V square = hn::Mul(r, r);
  const auto quadrant = hn::BitCast(kInts, rounded);
  const V y = hn::IfThenElse(hn::RebindMask(kTag, hn::TestBit(quadrant, hn::Set(kInts, 1))),
                             Polynomial(square, kCos),
                             hn::MulAdd(hn::Mul(r, square), Polynomial(square, kSin), r));
  const V half_turn = hn::BitCast(kTag, hn::ShiftLeft<30>(quadrant));
  return hn::Xor(y, hn::And(kCosine ? half_turn : hn::Xor(half_turn, x), hn::SignBit(kTag)));
}

// Larger angles need hundreds of bits of π, and are left to the C library.
template <bool kCosine>
HWY_NOINLINE void MendLargeAngles(const float* x, float* y) {
  for (int i = 0; i < kLanes; ++i) {
    if (std::abs(x[i]) > kLargestAngle) y[i] = kCosine ? std::cos(x[i]) : std::sin(x[i]);
  }
}

template <bool kCosine>
HWY_INLINE V WaveOfAnyAngle(V x) {
  const V y = Wave<kCosine>(x);
  if (HWY_LIKELY(hn::AllFalse(kTag, hn::Gt(hn::Abs(x), Splat(kLargestAngle))))) return y;
  float angles[kLanes];
  float values[kLanes];
  hn::StoreU(x, kTag, angles);
  hn::StoreU(y, kTag, values);
  MendLargeAngles<kCosine>(angles, values);
  return hn::LoadU(kTag, values);
}

HWY_INLINE V VectorSin(V x) { return WaveOfAnyAngle<false>(x); }
HWY_INLINE V VectorCos(V x) { return WaveOfAnyAngle<true>(x); }

// Up to 1 it is x + x³ P(x²), and from there π/2 - atan(1 / x).
HWY_INLINE V VectorAtan(V x) {
  constexpr float kP[] = {0.00292035984F, -0.0163665209F, 0.0432094261F, -0.0755199343F,
                          0.106658928F,   -0.142110243F,  0.199937686F,  -0.333331525F};
  const V size = hn::Abs(x);
  const auto large = hn::Gt(size, Splat(1));
  const V t = hn::IfThenElse(large, hn::Div(Splat(1), size), size);
  const V square = hn::Mul(t, t);
  const V angle = hn::MulAdd(hn::Mul(t, square), Polynomial(square, kP), t);
  const V complement = hn::Sub(Splat(std::numbers::pi_v<float> / 2), angle);
  return hn::CopySign(hn::IfThenElse(large, complement, angle), x);
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
