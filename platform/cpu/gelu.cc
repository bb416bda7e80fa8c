#include "platform/cpu/gelu.h"

#include <array>
#include <numbers>

#include "platform/cpu/threads.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/gelu.cc"
#include <hwy/foreach_target.h>

#include "platform/cpu/simd_groups.h"
#include "platform/cpu/simd_lines.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace {

// Calls `visit` with an array of places: four while they last, and then one.
template <class Visit>
HWY_INLINE void ForEachGroup(int64_t begin, int64_t end, const Visit& visit) {
  for (; begin + 4 * kLanes <= end; begin += 4 * kLanes) {
    const auto at = [&](int k) { return At{begin + k * kLanes, kLanes, 0}; };
    visit(std::array{at(0), at(1), at(2), at(3)});
  }
  Row{begin, end - begin}.ForEach([&](At at) HWY_ATTR { visit(std::array{at}); });
}

HWY_FLATTEN void GeluRange(const float* x, float* y, int64_t begin, int64_t end) {
  ForEachGroup(begin, end, [=]<size_t kCount>(const std::array<At, kCount>& at) HWY_ATTR {
    V phi[kCount];
    for (size_t k = 0; k < kCount; ++k) phi[k] = at[k].Load(x);
    Phi(phi);
    for (size_t k = 0; k < kCount; ++k) at[k].Store(hn::Mul(at[k].Load(x), phi[k]), y);
  });
}

// dx = dy (Φ(x) + x exp(-x² / 2) / √(2π))
HWY_FLATTEN void GeluGradRange(const float* x, const float* dy, float* dx, int64_t begin,
                               int64_t end) {
  constexpr auto kPeak = static_cast<float>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  ForEachGroup(begin, end, [=]<size_t kCount>(const std::array<At, kCount>& at) HWY_ATTR {
    V phi[kCount], bell[kCount];
    for (size_t k = 0; k < kCount; ++k) phi[k] = at[k].Load(x);
    Phi(phi);
    for (size_t k = 0; k < kCount; ++k) {
      const V exponent = hn::Mul(Square(at[k].Load(x)), Splat(-std::numbers::log2e_v<float> / 2));
      bell[k] = hn::Max(exponent, Splat(-127));
    }
    Exp2(bell);
    for (size_t k = 0; k < kCount; ++k) {
      const V slope = hn::MulAdd(hn::Mul(at[k].Load(x), Splat(kPeak)), bell[k], phi[k]);
      at[k].Store(MulNoNan(at[k].Load(dy), slope), dx);
    }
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
