#include "platform/cpu/offsets.h"

#include <algorithm>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/offsets.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// A GPU often waits for this, so the loop has no branch.
int64_t ScanSteps(const int64_t* offsets, int64_t count) {
  constexpr hn::CappedTag<int64_t, 8> kTag;
  constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kTag));
  auto all_signs = hn::Set(kTag, offsets[0]);
  auto all_longest = hn::Zero(kTag);
  int64_t i = 1;
  for (; i + kLanes <= count; i += kLanes) {
    const auto end = hn::LoadU(kTag, offsets + i);
    const auto step = hn::Sub(end, hn::LoadU(kTag, offsets + i - 1));
    all_signs = hn::Or(all_signs, hn::Or(end, step));
    all_longest = hn::Max(all_longest, step);
  }
  int64_t signs = hn::GetLane(hn::MinOfLanes(kTag, all_signs));
  int64_t longest = hn::GetLane(hn::MaxOfLanes(kTag, all_longest));
  for (; i < count; ++i) {
    signs |= offsets[i] | (offsets[i] - offsets[i - 1]);
    longest = std::max(longest, offsets[i] - offsets[i - 1]);
  }
  return signs < 0 ? -1 : longest;
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(ScanSteps);

int64_t LongestStep(std::span<const int64_t> offsets) {
  return offsets.empty() ? 0 : HWY_DYNAMIC_DISPATCH(ScanSteps)(offsets.data(), std::ssize(offsets));
}

}  // namespace lodflow::simd
#endif
