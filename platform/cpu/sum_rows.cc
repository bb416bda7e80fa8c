#include "platform/cpu/sum_rows.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/sum_rows.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// The sums stay in L1 while the rows stream past. A processor's own prefetching stops at each page.
void SumRowsInOrder(const float* x, int64_t rows, int64_t width, float divisor, float* out) {
  constexpr hn::CappedTag<float, 16> kTag;
  constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kTag));
  constexpr int64_t kAhead = 1024;
  for (int64_t row = 0; row < rows; ++row, x += width) {
    int64_t j = 0;
    for (; j + kLanes <= width; j += kLanes) {
      __builtin_prefetch(x + j + kAhead);
      const auto value = hn::LoadU(kTag, x + j);
      hn::StoreU(row == 0 ? value : hn::Add(hn::LoadU(kTag, out + j), value), kTag, out + j);
    }
    for (; j < width; ++j) out[j] = row == 0 ? x[j] : out[j] + x[j];
  }
  if (divisor == 1) return;
  for (int64_t j = 0; j < width; ++j) out[j] /= divisor;
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(SumRowsInOrder);

void SumRows(const float* x, int64_t rows, int64_t width, float divisor, float* out) {
  HWY_DYNAMIC_DISPATCH(SumRowsInOrder)(x, rows, width, divisor, out);
}

}  // namespace lodflow::simd
#endif
