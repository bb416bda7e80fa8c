#include "platform/cpu/gelu.h"

#include <numbers>

#include "platform/cpu/threads.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/gelu.cc"
#include <hwy/foreach_target.h>

#include "platform/cpu/simd_lines.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace {

// The polynomials are minimax fits. They go in pairs of terms (Estrin's scheme), since their
// latency would otherwise decide the speed.
HWY_INLINE V Pair(V x, float low, float high) { return hn::MulAdd(x, Splat(high), Splat(low)); }

// 2^x, for x from -127, which gives 0, to 127.
HWY_INLINE V Exp2(V x) {
  const V rounder = Splat(0x1.8p23F + 127);
  const V rounded = hn::Add(x, rounder);
  const V r = hn::Sub(x, hn::Sub(rounded, rounder));
  const V square = Square(r);
  V sum = hn::MulAdd(square, Splat(0.000153264613F), Pair(r, 0.00961850584F, 0.00133908063F));
  sum = hn::MulAdd(square, sum, Pair(r, 0.240226477F, 0.0555035993F));
  sum = hn::MulAdd(square, sum, Pair(r, 1, 0.693147182F));
  const auto scale = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<Tag>(), rounded));
  return hn::Mul(sum, hn::BitCast(kTag, scale));
}

// Φ(-|x|) = 2^(|x| P(|x|) - 1). From 6 on, that is below 10⁻⁹ and counts as 0.
HWY_INLINE V Phi(V x) {
  const V a = hn::Abs(x);
  const V square = Square(a);
  const V low = hn::MulAdd(square, Pair(a, -0.0525928177F, 0.00722505292F),
                           Pair(a, -1.15110743F, -0.459182203F));
  const V high = hn::MulAdd(square, Pair(a, 2.53141679e-05F, -1.59121839e-06F),
                            Pair(a, -0.000275074883F, -0.000123846083F));
  const V power = Exp2(hn::MulSub(a, hn::MulAdd(Square(square), high, low), Splat(1)));
  const V tail = hn::IfThenElseZero(hn::Lt(a, Splat(6)), power);
  return hn::IfThenElse(hn::Lt(x, Splat(0)), tail, hn::Sub(Splat(1), tail));
}

HWY_FLATTEN void GeluRange(const float* x, float* y, int64_t begin, int64_t end) {
  Row{begin, end - begin}.ForEach(
      [&](At at) HWY_ATTR { at.Store(hn::Mul(at.Load(x), Phi(at.Load(x))), y); });
}

// dx = dy (Φ(x) + x exp(-x² / 2) / √(2π))
HWY_FLATTEN void GeluGradRange(const float* x, const float* dy, float* dx, int64_t begin,
                               int64_t end) {
  constexpr auto kPeak = static_cast<float>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  Row{begin, end - begin}.ForEach([&](At at) HWY_ATTR {
    const V value = at.Load(x);
    const V exponent = hn::Mul(Square(value), Splat(-std::numbers::log2e_v<float> / 2));
    const V bell = Exp2(hn::Max(exponent, Splat(-127)));
    const V slope = hn::MulAdd(hn::Mul(value, Splat(kPeak)), bell, Phi(value));
    at.Store(MulNoNan(at.Load(dy), slope), dx);
  });
}

}  // namespace
}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(GeluRange);
HWY_EXPORT(GeluGradRange);

void Gelu(int threads, const float* x, float* y, int64_t count) {
  ParallelFor(threads, count, 2, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(GeluRange)(x, y, begin, end);
  });
}

void GeluGrad(int threads, const float* x, const float* dy, float* dx, int64_t count) {
  ParallelFor(threads, count, 4, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(GeluGradRange)(x, dy, dx, begin, end);
  });
}

}  // namespace lodflow::simd
#endif
