#include "platform/cpu/remainder.h"

#include <cmath>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/remainder.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

void ScalarRemainders(const float* x, const float* y, float* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const float rest = std::fmod(x[i], y[i]);
    out[i] = rest != 0 && (rest < 0) != (y[i] < 0) ? rest + y[i] : rest;
  }
}

// In double, a quotient below 2²⁸ has the right whole part, and that times y is exact.
void VectorRemainders(const float* x, const float* y, float* out, int64_t count) {
  constexpr hn::CappedTag<double, 8> kWide;
  constexpr hn::Rebind<float, decltype(kWide)> kTag;
  constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kWide));
  const auto zero = hn::Zero(kWide);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto a = hn::PromoteTo(kWide, hn::LoadU(kTag, x + i));
    const auto b = hn::PromoteTo(kWide, hn::LoadU(kTag, y + i));
    const auto quotient = hn::Div(a, b);
    const auto rest = hn::CopySign(hn::NegMulAdd(hn::Trunc(quotient), b, a), a);
    const auto exact =
        hn::And(hn::Lt(hn::Abs(quotient), hn::Set(kWide, 0x1p28)), hn::Eq(rest, rest));
    if (hn::AllTrue(kWide, exact)) {
      const auto like_y = hn::IfThenElse(hn::Lt(hn::Mul(rest, b), zero), hn::Add(rest, b), rest);
      hn::StoreU(hn::DemoteTo(kTag, like_y), kTag, out + i);
    } else {
      ScalarRemainders(x + i, y + i, out + i, kLanes);
    }
  }
  ScalarRemainders(x + i, y + i, out + i, count - i);
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(VectorRemainders);

void Remainders(const float* x, const float* y, float* out, int64_t count) {
  HWY_DYNAMIC_DISPATCH(VectorRemainders)(x, y, out, count);
}

}  // namespace lodflow::simd
#endif
