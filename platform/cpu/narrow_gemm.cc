#include "platform/cpu/narrow_gemm.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "platform/cpu/gelu.h"
#include "platform/cpu/simd.h"
#include "platform/cpu/threads.h"
#include "platform/divide_up.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/narrow_gemm.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lodflow::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Integers = hn::RebindToSigned<Floats>;
using V = hn::Vec<Floats>;
using enum DotKernel::Word;

constexpr Floats kFloats;
constexpr Integers kIntegers;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);
constexpr int64_t kColumns = DotKernel::kColumns;
constexpr int64_t kPanel = DotKernel::kPanel;

// Calls `visit(position, vector)` along a row, whose end is filled up with zeros.
template <class Visit>
HWY_INLINE void ForEachVector(const float* row, int64_t count, const Visit& visit) {
  int64_t j = 0;
  for (; j + kLanes <= count; j += kLanes) visit(j, hn::LoadU(kFloats, row + j));
  if (j == count) return;
  float rest[kLanes] = {};
  std::copy(row + j, row + count, rest);
  visit(j, hn::LoadU(kFloats, rest));
}

// A value is scale × (its integer - zero).
struct Quantization {
  float scale = 1;
  int32_t zero = 0;
};

// The range has 0 in it, so that 0 is exact.
Quantization QuantizeRow(const float* row, int64_t count, uint8_t* to) {
  V lows = hn::Zero(kFloats), highs = lows;
  auto finite = hn::Eq(lows, lows);
  ForEachVector(row, count, [&](int64_t, V x) HWY_ATTR {
    lows = hn::Min(lows, x);
    highs = hn::Max(highs, x);
    finite = hn::And(finite, hn::IsFinite(x));
  });
  if (!hn::AllTrue(kFloats, finite)) return {NAN};
  const float low = hn::GetLane(hn::MinOfLanes(kFloats, lows));
  const float high = hn::GetLane(hn::MaxOfLanes(kFloats, highs));
  const float scale = std::max(high / 255 - low / 255, FLT_MIN);
  const auto zero = static_cast<int32_t>(std::lrint(-low / scale));
  const V inverse = hn::Set(kFloats, 1 / scale);
  ForEachVector(row, count, [&](int64_t j, V x) HWY_ATTR {
    const hn::Rebind<uint8_t, Floats> narrow;
    const auto q = hn::Add(hn::NearestInt(hn::Mul(x, inverse)), hn::Set(kIntegers, zero));
    hn::StoreU(hn::DemoteTo(narrow, q), narrow, to + j);
  });
  return {scale, zero};
}

// The scales of kLanes columns of a panel that is [k, kPanel]. Those that are not finite get NaN.
V ScalesOfColumns(const float* panel, int64_t k) {
  const V zero = hn::Zero(kFloats);
  V largest = zero, largest_mean = zero;  // A quad's sum could overflow.
  auto finite = hn::Eq(zero, zero);
  for (int64_t quad = 0; quad < RoundUp(k, 8) / 4; ++quad) {
    V positive = zero, negative = zero;
    for (const int offset : {0, 1, 4, 5}) {
      const int64_t i = quad / 2 * 8 + quad % 2 * 2 + offset;
      if (i >= k) break;
      const V x = hn::Load(kFloats, panel + i * kPanel);
      positive = hn::MulAdd(hn::Max(x, zero), hn::Set(kFloats, 0.25F), positive);
      negative = hn::MulAdd(hn::Min(x, zero), hn::Set(kFloats, -0.25F), negative);
      largest = hn::Max(largest, hn::Abs(x));
      finite = hn::And(finite, hn::IsFinite(x));
    }
    largest_mean = hn::Max(largest_mean, hn::Max(positive, negative));
  }
  // Rounding adds up to a half to each integer. Beside this least scale, an underflow adds nothing.
  const V least = hn::Set(kFloats, 256 * FLT_MIN);
  const V safe =
      hn::Max(hn::Div(largest_mean, hn::Set(kFloats, DotKernel::kLargestQuad / 4.F - 0.5F)), least);
  // The largest weight is a whole number of steps, so that weights of one size are exact.
  const V steps = hn::Max(hn::Floor(hn::Div(largest, safe)), hn::Set(kFloats, 1));
  return hn::IfThenElse(finite, hn::Max(hn::Div(largest, steps), safe), hn::Set(kFloats, NAN));
}

// To the nearest, and of two to the even one.
HWY_INLINE hn::Vec<Integers> BFloat16Bits(V x) {
  const auto bits = hn::BitCast(kIntegers, hn::IfThenElse(hn::IsNaN(x), hn::Set(kFloats, NAN), x));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kIntegers, 1));
  return hn::ShiftRight<16>(hn::Add(bits, hn::Add(odd, hn::Set(kIntegers, 0x7fff))));
}

void RoundRow(const float* row, int64_t count, int16_t* to) {
  ForEachVector(row, count, [&](int64_t j, V x) HWY_ATTR {
    const hn::Rebind<int16_t, Floats> narrow;
    hn::StoreU(hn::DemoteTo(narrow, BFloat16Bits(x)), narrow, to + j);
  });
}

class Multiplication {
 public:
  Multiplication(const DotKernel& kernel, const Product& p, bool gelu)
      : kernel_(kernel),
        p_(p),
        gelu_(gelu),
        per_word_(kernel.word == kFourInt8 ? 4 : 2),
        words_(RoundUp(p.k, per_word_ * DotKernel::kWordStep) / per_word_),
        columns_(RoundUp(p.n, kColumns)) {}

  Buffer Weights(int slot, Allocator& scratch, int threads) const {
    const auto pack = [&] { return PackWeights(scratch, threads); };
    if (p_.weights == nullptr) return pack();
    // The keys of gemm.cc have no negative layout.
    const int64_t layout = -1 - ((p_.b_pitch * 2 + p_.transpose_b) * 4 + int64_t(kernel_.word));
    const Buffer kept =
        p_.weights->Derived(slot, {reinterpret_cast<int64_t>(p_.b), p_.k, p_.n, layout}, pack);
    return kept ? kept : pack();
  }

  void Run(const Buffer& packed, Allocator& scratch, int threads) const {
    // With too few blocks of rows for the threads, each block is divided by columns.
    const int64_t blocks = RoundUp(p_.m, kernel_.block_rows) / kernel_.block_rows;
    const int64_t parts = std::min(RoundUp(threads, blocks) / blocks, columns_ / kColumns);
    const int64_t cost = std::min<int64_t>(p_.m + 3, kernel_.block_rows) * p_.n * p_.k / parts / 64;
    ParallelFor(threads, blocks * parts, cost, [&](int64_t begin, int64_t end) {
      const Buffer memory = scratch.Allocate(kernel_.block_rows * (words_ + kColumns) * 4);
      std::memset(memory.data(), 0, std::min<int64_t>(p_.m, kernel_.block_rows) * words_ * 4);
      const auto edge = [&](int64_t part) { return columns_ / kColumns * part / parts * kColumns; };
      if (kernel_.begin != nullptr) kernel_.begin();
      for (int64_t i = begin; i < end; ++i) {
        RunBlock(packed, i / parts * kernel_.block_rows, edge(i % parts),
                 std::min(p_.n, edge(i % parts + 1)), memory.data<uint32_t>());
      }
      if (kernel_.end != nullptr) kernel_.end();
    });
  }

 private:
  // The panels are followed by each column's scale, and the sum of its integers.
  float* ScalesIn(const Buffer& packed) const { return packed.data<float>() + words_ * columns_; }
  int32_t* TotalsIn(const Buffer& packed) const {
    return packed.data<int32_t>() + (words_ + 1) * columns_;
  }

  Buffer PackWeights(Allocator& scratch, int threads) const {
    Buffer packed = scratch.Allocate((words_ + 2) * columns_ * 4);
    std::memset(packed.data(), 0, (words_ + 2) * columns_ * 4);
    ParallelFor(threads, RoundUp(p_.n, kPanel) / kPanel, kPanel * p_.k,
                [&](int64_t begin, int64_t end) {
                  const Buffer panel = scratch.Allocate(p_.k * kPanel * 4);
                  for (int64_t first = begin * kPanel; first < end * kPanel; first += kPanel) {
                    CopyPanel(first, panel.data<float>());
                    for (int64_t j = 0; j < kPanel; j += kLanes)
                      PackColumns(panel.data<float>() + j, first + j, packed);
                  }
                });
    return packed;
  }

  // As [k, kPanel], with zeros beyond the last column.
  void CopyPanel(int64_t first, float* to) const {
    const int64_t width = std::min(kPanel, p_.n - first);
    const int64_t down = p_.transpose_b ? 1 : p_.b_pitch, across = p_.transpose_b ? p_.b_pitch : 1;
    const float* b = static_cast<const float*>(p_.b) + first * across;
    if (width < kPanel) std::fill_n(to, p_.k * kPanel, 0);
    for (int64_t i = 0; i < p_.k; ++i, b += down, to += kPanel) {
      if (across == 1 && width == kPanel) {
        std::memcpy(to, b, kPanel * sizeof(float));
      } else {
        for (int64_t j = 0; j < width; ++j) to[j] = b[j * across];
      }
    }
  }

  // Takes kLanes columns of such a panel.
  void PackColumns(const float* panel, int64_t column, const Buffer& packed) const {
    const V scale = ScalesOfColumns(panel, p_.k);
    const auto finite = hn::IsFinite(scale);
    hn::Store(scale, kFloats, ScalesIn(packed) + column);

    const int bits = 32 / per_word_;
    const auto mask = hn::Set(kIntegers, (1 << bits) - 1);
    int32_t* to = packed.data<int32_t>() + column / kPanel * kPanel * words_ + column % kPanel;
    auto total = hn::Zero(kIntegers);
    for (int64_t i = 0; i < p_.k; to += kPanel) {
      auto word = hn::Zero(kIntegers);
      for (int shift = 0; shift < 32 && i < p_.k; shift += bits, ++i) {
        const V x = hn::Load(kFloats, panel + i * kPanel);
        const auto integer = kernel_.word == kTwoBFloat16
                                 ? BFloat16Bits(x)
                                 : hn::NearestInt(hn::IfThenElseZero(finite, hn::Div(x, scale)));
        total = hn::Add(total, integer);
        word = hn::Or(word, hn::ShiftLeftSame(hn::And(integer, mask), shift));
      }
      hn::Store(word, kIntegers, to);
    }
    hn::Store(total, kIntegers, TotalsIn(packed) + column);
  }

  Quantization PackRow(int64_t row, uint32_t* to) const {
    const float* a = static_cast<const float*>(p_.a) + row * p_.a_pitch;
    if (kernel_.word == kFourInt8) return QuantizeRow(a, p_.k, reinterpret_cast<uint8_t*>(to));
    RoundRow(a, p_.k, reinterpret_cast<int16_t*>(to));
    return {};
  }

  // Turns kColumns sums into floats, and adds the bias.
  HWY_INLINE void Widen(const uint32_t* sums, Quantization row, const float* scales,
                        const int32_t* totals, const float* bias, float* to) const {
    const bool is_float = kernel_.word == kTwoBFloat16;
    for (int64_t j = 0; j < kColumns; j += kLanes) {
      const auto sum = hn::Load(kIntegers, reinterpret_cast<const int32_t*>(sums) + j);
      V value = hn::BitCast(kFloats, sum);
      if (!is_float) {
        const auto excess = hn::Mul(hn::Set(kIntegers, row.zero), hn::Load(kIntegers, totals + j));
        value =
            hn::Mul(hn::ConvertTo(kFloats, hn::Sub(sum, excess)), hn::Load(kFloats, scales + j));
      }
      hn::StoreU(hn::MulAdd(value, hn::Set(kFloats, row.scale), hn::Load(kFloats, bias + j)),
                 kFloats, to + j);
    }
  }

  void RunBlock(const Buffer& packed, int64_t top, int64_t first, int64_t end, uint32_t* a) const {
    constexpr int kMostRows = 64;
    const int64_t rows = std::min<int64_t>(kernel_.block_rows, p_.m - top);
    uint32_t* sums = a + kernel_.block_rows * words_;
    float* c = static_cast<float*>(p_.c) + top * p_.c_pitch;
    Quantization quantized[kMostRows];
    for (int64_t r = 0; r < rows; ++r) quantized[r] = PackRow(top + r, a + r * words_);

    for (int64_t column = first; column < end; column += kColumns) {
      const int64_t width = std::min(kColumns, end - column);
      HWY_ALIGN float bias[kColumns] = {};
      float edge[kColumns];
      if (p_.bias != nullptr) std::copy_n(static_cast<const float*>(p_.bias) + column, width, bias);
      kernel_.multiply(a, rows, words_, packed.data<uint32_t>() + column * words_, sums);
      for (int64_t r = 0; r < rows; ++r) {
        float* to = c + r * p_.c_pitch + column;
        Widen(sums + r * kColumns, quantized[r], ScalesIn(packed) + column,
              TotalsIn(packed) + column, bias, width == kColumns ? to : edge);
        if (width < kColumns) std::copy_n(edge, width, to);
      }
    }
    for (int64_t r = 0; r < rows; ++r) {
      float* row = c + r * p_.c_pitch + first;
      if (p_.activation != Activation::kIdentity)
        simd::Activate(p_.activation, nullptr, row, end - first);
      if (gelu_) simd::Gelu(1, row, row, end - first);
    }
  }

  const DotKernel& kernel_;
  const Product& p_;
  const bool gelu_;
  const int per_word_;
  const int64_t words_;
  const int64_t columns_;
};

Buffer PackNarrow(const DotKernel& kernel, const Product& gemm, int slot, Allocator& scratch,
                  int threads) {
  return Multiplication(kernel, gemm.WithPitches(), false).Weights(slot, scratch, threads);
}

void RunNarrow(const DotKernel& kernel, const Product& gemm, const Buffer& packed, bool gelu,
               Allocator& scratch, int threads) {
  Multiplication(kernel, gemm.WithPitches(), gelu).Run(packed, scratch, threads);
}

}  // namespace
}  // namespace lodflow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow {

HWY_EXPORT(PackNarrow);
HWY_EXPORT(RunNarrow);

Buffer NarrowWeights(const DotKernel& kernel, const Product& gemm, int slot, Allocator& scratch,
                     int threads) {
  return HWY_DYNAMIC_DISPATCH(PackNarrow)(kernel, gemm, slot, scratch, threads);
}

void NarrowGemm(const DotKernel& kernel, const Product& gemm, const Buffer& packed,
                Allocator& scratch, int threads) {
  if (gemm.m * gemm.n == 0) return;
  HWY_DYNAMIC_DISPATCH(RunNarrow)(kernel, gemm, packed, false, scratch, threads);
}

void NarrowGemm(const DotKernel& kernel, const Product& gemm, bool gelu, Allocator& scratch,
                int threads) {
  if (gemm.m * gemm.n == 0) return;
  const Buffer packed = NarrowWeights(kernel, gemm, 1, scratch, threads);
  HWY_DYNAMIC_DISPATCH(RunNarrow)(kernel, gemm, packed, gelu, scratch, threads);
}

}  // namespace lodflow
#endif
