#include "platform/cpu/propagate.h"

#include <algorithm>
#include <limits>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/propagate.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Vectors that would pass the end of a row overlap those before them, so no mask is needed.
template <bool kMaxima, int kMaxLanes, int kVectors>
HWY_INLINE void Columns(const float* from, const float* matrix, int64_t size, float* to) {
  constexpr hn::CappedTag<float, kMaxLanes> kTag;
  constexpr int64_t kLanes = hn::MaxLanes(kTag);
  for (int64_t first = 0; first < size; first += kVectors * kLanes) {
    int64_t columns[kVectors];
    hn::Vec<decltype(kTag)> totals[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = std::min(first + v * kLanes, size - kLanes);
      totals[v] = hn::Set(kTag, kMaxima ? -std::numeric_limits<float>::infinity() : 0);
    }
    for (int64_t a = 0; a < size; ++a) {
      const auto source = hn::Set(kTag, from[a]);
      for (int v = 0; v < kVectors; ++v) {
        const auto entry = hn::LoadU(kTag, matrix + a * size + columns[v]);
        totals[v] = kMaxima ? hn::Max(hn::Add(source, entry), totals[v])
                            : hn::MulAdd(source, entry, totals[v]);
      }
    }
    for (int v = 0; v < kVectors; ++v) hn::StoreU(totals[v], kTag, to + columns[v]);
  }
}

template <bool kMaxima>
HWY_INLINE void Propagate(const float* from, const float* matrix, int64_t size, float* to) {
  if (size >= 16) return Columns<kMaxima, 16, 4>(from, matrix, size, to);
  if (size >= 8) return Columns<kMaxima, 8, 2>(from, matrix, size, to);
  Columns<kMaxima, 4, 2>(from, matrix, size, to);
}

void Sums(const float* from, const float* matrix, int64_t size, float* to) {
  Propagate<false>(from, matrix, size, to);
}

void Maxima(const float* from, const float* matrix, int64_t size, float* to) {
  Propagate<true>(from, matrix, size, to);
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(Sums);
HWY_EXPORT(Maxima);

void PropagateSums(const float* from, const float* matrix, int64_t size, float* to) {
  HWY_DYNAMIC_DISPATCH(Sums)(from, matrix, size, to);
}

void PropagateMaxima(const float* from, const float* matrix, int64_t size, float* to) {
  HWY_DYNAMIC_DISPATCH(Maxima)(from, matrix, size, to);
}

}  // namespace lodflow::simd
#endif
