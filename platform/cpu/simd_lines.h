// Loops over the lines that run along one axis of a tensor. A kernel is written once, for a Row,
// whose elements are neighbours, and for Columns, which lie side by side:
//
//   const auto sums = lines.Sum([&](At at) HWY_ATTR { return at.Load(x); });
//   lines.ForEach([&](At at) HWY_ATTR { at.Store(hn::Div(at.Load(x), sums[at]), y); });
//
// It is included like simd_math.h.
#if defined(LODFLOW_SIMD_LINES_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LODFLOW_SIMD_LINES_H
#undef LODFLOW_SIMD_LINES_H
#else
#define LODFLOW_SIMD_LINES_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "platform/cpu/lines.h"
#include "platform/cpu/simd_math.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {

// The place of one vector in a tensor, of which `size` lanes belong to the lines.
struct At {
  // The other lanes are zeros.
  HWY_INLINE V Load(const float* tensor) const {
    if (size == kLanes) return hn::LoadU(kTag, tensor + offset);
#if HWY_TARGET <= HWY_AVX2
    return hn::MaskedLoad(hn::FirstN(kTag, size), kTag, tensor + offset);
#else
    float lanes[kLanes] = {};
    for (int i = 0; i < kLanes - 1; ++i) lanes[i] = i < size ? tensor[offset + i] : 0;
    return hn::LoadU(kTag, lanes);
#endif
  }

  HWY_INLINE void Store(V value, float* tensor) const {
    if (size == kLanes) return hn::StoreU(value, kTag, tensor + offset);
#if HWY_TARGET <= HWY_AVX2
    hn::BlendedStore(value, hn::FirstN(kTag, size), kTag, tensor + offset);
#else
    float lanes[kLanes];
    hn::StoreU(value, kTag, lanes);
    for (int i = 0; i < kLanes - 1; ++i) {
      if (i < size) tensor[offset + i] = lanes[i];
    }
#endif
  }

  int64_t offset;
  int size;
  int line;  // That of the first lane, among Columns.
};

struct Row {
  // A number for each line.
  struct Values {
    HWY_INLINE V operator[](At /*at*/) const { return Splat(lines[0]); }
    float lines[1];
  };

  template <class Visit>
  HWY_INLINE void ForEach(const Visit& visit) const {
    int64_t j = 0;
    for (; j + kLanes <= count; j += kLanes) visit(At{first + j, kLanes, 0});
    if (j < count) visit(At{first + j, static_cast<int>(count - j) % kLanes, 0});
  }

  // The values `of(at)`, which may use other Values but no tensor.
  template <class Of>
  HWY_INLINE Values Derive(const Of& of) const {
    return {hn::GetLane(of(At{first, kLanes, 0}))};
  }

  // Blocks are added in float, and their sums in double, so that rounding does not grow with count.
  template <class Term>
  HWY_INLINE Values Sum(const Term& term) const {
    constexpr int64_t kBlock = 128 * kLanes;
    const auto add = [](V a, V b) HWY_ATTR { return hn::Add(a, b); };
    double total = 0;
    for (int64_t j = 0; j < count; j += kBlock) {
      const V sums = Reduce(j, std::min(j + kBlock, count), Splat(0), add, term);
      total += hn::GetLane(hn::SumOfLanes(kTag, sums));
    }
    return {static_cast<float>(total)};
  }

  // It is unspecified if the line has a NaN.
  HWY_INLINE Values Max(const float* x) const {
    const V largest = Reduce(
        0, count, Splat(-kInfinity), [](V a, V b) HWY_ATTR { return hn::Max(a, b); },
        [&](At at) HWY_ATTR { return at.Load(x); });
    return {hn::GetLane(hn::MaxOfLanes(kTag, largest))};
  }

  // Four partial results hide the latency of `combine`.
  template <class Combine, class Term>
  HWY_INLINE V Reduce(int64_t j, int64_t end, V none, const Combine& combine,
                      const Term& term) const {
    V a = none, b = none, c = none, d = none;
    for (; j + 4 * kLanes <= end; j += 4 * kLanes) {
      a = combine(a, term(At{first + j, kLanes, 0}));
      b = combine(b, term(At{first + j + kLanes, kLanes, 0}));
      c = combine(c, term(At{first + j + 2 * kLanes, kLanes, 0}));
      d = combine(d, term(At{first + j + 3 * kLanes, kLanes, 0}));
    }
    for (; j + kLanes <= end; j += kLanes) a = combine(a, term(At{first + j, kLanes, 0}));
    if (j < end) {
      const int size = static_cast<int>(end - j) % kLanes;
      b = combine(b, hn::IfThenElse(hn::FirstN(kTag, size), term(At{first + j, size, 0}), none));
    }
    return combine(combine(a, b), combine(c, d));
  }

  int64_t first;
  int64_t count;
  static constexpr int64_t stride = 1;
  static constexpr int width = 1;
};

struct Columns {
  struct Values {
    HWY_INLINE V operator[](At at) const { return hn::LoadU(kTag, lines + at.line); }
    HWY_INLINE void Set(At at, V value) { hn::StoreU(value, kTag, lines + at.line); }
    HWY_ALIGN float lines[kColumnsAtOnce];
  };

  template <class Of>
  HWY_INLINE Values Derive(const Of& of) const {
    Values values;
    for (int k = 0; k < width; k += kLanes)
      values.Set({first, kLanes, k}, of(At{first, kLanes, k}));
    return values;
  }

  template <class Visit>
  HWY_INLINE void ForEach(const Visit& visit) const {
    ForEachIn(0, count, visit);
  }

  template <class Term>
  HWY_INLINE Values Sum(const Term& term) const {
    constexpr int64_t kBlock = 64;
    double totals[kColumnsAtOnce];
    std::fill_n(totals, width, 0);
    Values sums = Derive([](At) HWY_ATTR { return Splat(0); });
    const auto add = [&](At at, V value) HWY_ATTR { sums.Set(at, hn::Add(sums[at], value)); };
    for (int64_t j = 0; j < count;) {
      const int64_t end = std::min(j + kBlock, count);
      // Four rows at once save most of the stores.
      for (; width % kLanes == 0 && j + 4 <= end; j += 4) {
        for (int k = 0; k < width; k += kLanes) {
          const auto row = [&](int i) HWY_ATTR {
            return term(At{first + (j + i) * stride + k, kLanes, k});
          };
          add({first, kLanes, k}, hn::Add(hn::Add(row(0), row(1)), hn::Add(row(2), row(3))));
        }
      }
      ForEachIn(std::exchange(j, end), end, [&](At at) HWY_ATTR { add(at, term(at)); });
      for (int k = 0; k < width; ++k) totals[k] += std::exchange(sums.lines[k], 0);
    }
    for (int k = 0; k < width; ++k) sums.lines[k] = static_cast<float>(totals[k]);
    return sums;
  }

  HWY_INLINE Values Max(const float* x) const {
    Values largest = Derive([](At) HWY_ATTR { return Splat(-kInfinity); });
    ForEach([&](At at) HWY_ATTR { largest.Set(at, hn::Max(largest[at], at.Load(x))); });
    return largest;
  }

  template <class Visit>
  HWY_INLINE void ForEachIn(int64_t begin, int64_t end, const Visit& visit) const {
    for (int64_t at = first + begin * stride; begin < end; ++begin, at += stride) {
      int k = 0;
      for (; k + kLanes <= width; k += kLanes) visit(At{at + k, kLanes, k});
      if (k < width) visit(At{at + k, width % kLanes, k});
    }
  }

  int64_t first;
  int64_t count;
  int64_t stride;
  int width;  // The number of lines.
};

// The values `of(k)`, for each line k.
template <class Lines, class Of>
HWY_INLINE typename Lines::Values PerLine(const Lines& lines, const Of& of) {
  // This clears the spare lanes of the last vector.
  auto values = lines.Derive([](At) HWY_ATTR { return Splat(0); });
  for (int k = 0; k < lines.width; ++k) values.lines[k] = of(k);
  return values;
}

template <class Lines>
HWY_INLINE typename Lines::Values Read(const Lines& lines, const float* from) {
  return PerLine(lines, [&](int k) HWY_ATTR { return from[k]; });
}

// Does nothing if `to` is null.
template <class Lines>
HWY_INLINE void Write(const Lines& lines, const typename Lines::Values& values, float* to,
                      int64_t index) {
  for (int k = 0; to != nullptr && k < lines.width; ++k) to[index + k] = values.lines[k];
}

// Calls `kernel(lines, index)` for some of the parts that ForEachPart counts. `index` is that of
// the first line among all outer × inner.
template <class Kernel>
HWY_INLINE void ForEachLines(AxisSplit axis, int64_t begin, int64_t end, const Kernel& kernel) {
  if (axis.inner == 1) {
    for (int64_t row = begin; row < end; ++row) kernel(Row{row * axis.count, axis.count}, row);
    return;
  }
  for (int64_t part = begin; part < end; ++part) {
    const int64_t outer = part / StripsOf(axis.inner);
    const int64_t column = part % StripsOf(axis.inner) * kColumnsAtOnce;
    const auto width = static_cast<int>(std::min(kColumnsAtOnce, axis.inner - column));
    kernel(Columns{outer * axis.count * axis.inner + column, axis.count, axis.inner, width},
           outer * axis.inner + column);
  }
}

}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
