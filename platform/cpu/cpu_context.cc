#include "platform/cpu/cpu_context.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "platform/cpu/gemm.h"
#include "platform/cpu/threads.h"
#include "platform/for_each.h"
#include "platform/memory/pooled.h"

namespace lodflow {
namespace {

// Copying this many bytes is about one simple operation.
constexpr int64_t kBytesPerOperation = 8;

// A copy this large would not stay in the cache anyway.
constexpr int64_t kUncachedBytes = int64_t{16} << 20;

// Writes past the cache, which saves reading the lines that it overwrites. EndUncached must
// follow before another thread reads them.
void CopyUncached(std::byte* to, const std::byte* from, int64_t bytes) {
  int64_t done = 0;
#ifdef __SSE2__
  constexpr int64_t kLine = 64;
  if (bytes >= 16 * kLine) {
    done = -reinterpret_cast<intptr_t>(to) & (kLine - 1);
    std::memcpy(to, from, done);
    for (const int64_t end = bytes - (bytes - done) % kLine; done < end; done += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
    }
  }
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

void EndUncached() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

void CopyPart(const CopyRange& range, int64_t offset, int64_t bytes, bool uncached) {
  if (range.from == nullptr) {
    std::memset(range.to + offset, 0, bytes);
  } else if (uncached) {
    CopyUncached(range.to + offset, range.from + offset, bytes);
  } else {
    std::memcpy(range.to + offset, range.from + offset, bytes);
  }
}

// Separate lanes let the additions overlap.
template <class T>
double SumRow(const T* row, int64_t count) {
  constexpr int kLanes = 8;
  std::array<double, kLanes> lanes = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += row[i + lane];
  }
  double sum = 0;
  for (; i < count; ++i) sum += row[i];
  for (const double lane : lanes) sum += lane;
  return sum;
}

// Rows are added in T a few at a time, and those subtotals in double, so that rounding does not
// grow with the number of rows.
template <class T>
void SumColumns(const T* in, int64_t rows, int64_t pitch, int width, double scale, T* out) {
  constexpr int64_t kRowsAtOnce = 64;
  std::array<double, kStripWidth> totals = {};
  for (int64_t first = 0; first < rows; first += kRowsAtOnce) {
    std::array<T, kStripWidth> subtotals = {};
    for (int64_t row = first; row < std::min(rows, first + kRowsAtOnce); ++row) {
      for (int j = 0; j < width; ++j) subtotals[j] += in[row * pitch + j];
    }
    for (int j = 0; j < width; ++j) totals[j] += subtotals[j];
  }
  for (int j = 0; j < width; ++j) out[j] = static_cast<T>(totals[j] * scale);
}

// The table's row of a frequent id is moved to a total in double after every so many terms, so that
// rounding does not grow with their number.
struct FrequentIds {
  static constexpr int kTermsAtOnce = 128;

  explicit FrequentIds(const RowScatter& s) {
    if (s.count < kTermsAtOnce) return;
    PooledVector<uint8_t> terms(s.height);
    for (int64_t i = 0; i < s.count; ++i) {
      if (!s.Takes(s.ids[i]) || ++terms[s.ids[i]] < kTermsAtOnce) continue;
      terms[s.ids[i]] = 0;
      moves.push_back(i);
      ids.push_back(s.ids[i]);
    }
    std::ranges::sort(ids);
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  }

  int64_t IndexOf(int64_t id) const { return std::ranges::lower_bound(ids, id) - ids.begin(); }

  PooledVector<int64_t> ids;    // Sorted.
  PooledVector<int64_t> moves;  // The rows after which a sum is moved.
};

// Some columns of AddRows. `totals` has a row of zeros for each frequent id.
template <class T>
void AddColumns(const RowScatter& s, const FrequentIds& frequent, int64_t column, int width,
                double* totals, T* table) {
  auto move = frequent.moves.begin();
  for (int64_t i = 0; i < s.count; ++i) {
    if (!s.Takes(s.ids[i])) continue;
    const T* from = static_cast<const T*>(s.rows) + i * s.width + column;
    T* to = table + s.ids[i] * s.width + column;
    for (int j = 0; j < width; ++j) to[j] += from[j];
    if (move == frequent.moves.end() || *move != i) continue;
    ++move;
    double* total = totals + frequent.IndexOf(s.ids[i]) * s.width + column;
    for (int j = 0; j < width; ++j) total[j] += std::exchange(to[j], T(0));
  }
  for (int64_t k = 0; k < std::ssize(frequent.ids); ++k) {
    T* to = table + frequent.ids[k] * s.width + column;
    for (int j = 0; j < width; ++j)
      to[j] = static_cast<T>(to[j] + totals[k * s.width + column + j]);
  }
}

template <class From, class To>
void ConvertMatrix(DeviceContext& device, int64_t rows, int64_t columns, const From* from,
                   int64_t from_pitch, To* to, int64_t to_pitch) {
  ForEachRow(device, rows, columns, [=](int64_t i, Team /*team*/) {
    std::transform(from + i * from_pitch, from + i * from_pitch + columns, to + i * to_pitch,
                   Convert<To, From>);
  });
}

// A GEMM of 16-bit matrices, by way of copies in float32. That is what a GPU computes too, since
// the product of two such values is exact in float32.
template <class T>
void WidenedGemm(DeviceContext& device, const Product& p) {
  using Sum = Accumulator<T>;
  const Buffer memory = device.allocator().Allocate((p.m * p.k + p.k * p.n + p.n + p.m * p.n) *
                                                    static_cast<int64_t>(sizeof(Sum)));
  for (int64_t i = 0; i < p.batch.count && p.m * p.n > 0; ++i) {
    Sum* next = memory.data<Sum>();
    const auto widen = [&](const void* from, int64_t offset, int64_t pitch, int64_t rows,
                           int64_t columns, bool transposed) {
      if (transposed) std::swap(rows, columns);
      ConvertMatrix(device, rows, columns, static_cast<const T*>(from) + offset, pitch, next,
                    columns);
      return std::exchange(next, next + rows * columns);
    };
    Product wide = {.type = kTypeOf<Sum>,
                    .m = p.m,
                    .n = p.n,
                    .k = p.k,
                    .a = widen(p.a, i * p.batch.a, p.a_pitch, p.m, p.k, p.transpose_a),
                    .transpose_a = p.transpose_a,
                    .b = widen(p.b, i * p.batch.b, p.b_pitch, p.k, p.n, p.transpose_b),
                    .transpose_b = p.transpose_b,
                    .accumulate = p.accumulate,
                    .bias = p.bias != nullptr ? widen(p.bias, 0, 0, 1, p.n, false) : nullptr,
                    .activation = p.activation};
    Sum* sums = p.accumulate ? widen(p.c, i * p.batch.c, p.c_pitch, p.m, p.n, false) : next;
    wide.c = sums;
    Gemm(wide, device.allocator(), device.threads);
    ConvertMatrix(device, p.m, p.n, sums, p.n, static_cast<T*>(p.c) + i * p.batch.c, p.c_pitch);
  }
}

class CpuContext final : public DeviceContext {
 public:
  CpuContext() : DeviceContext(Allocator::HostMemory()) {}

  void Copy(void* to, Place /*to_place*/, const void* from, Place /*from_place*/,
            int64_t bytes) override {
    const CopyRange range = {static_cast<std::byte*>(to), static_cast<const std::byte*>(from),
                             bytes};
    CopyRanges({&range, 1});
  }

  // Threads divide the bytes, not ranges, so one long sequence does not hold up the rest.
  void CopyRanges(std::span<const CopyRange> ranges) override {
    int64_t total = 0;
    for (const CopyRange& range : ranges) total += range.bytes;
    const int64_t pieces = (total + kBytesPerOperation - 1) / kBytesPerOperation;
    ParallelFor(threads, pieces, 1, [&](int64_t first_piece, int64_t end_piece) {
      int64_t begin = first_piece * kBytesPerOperation;
      int64_t end = end_piece * kBytesPerOperation;
      for (const CopyRange& range : ranges) {
        const int64_t offset = std::max<int64_t>(begin, 0);
        const int64_t bytes = std::min(end, range.bytes) - offset;
        if (bytes > 0) CopyPart(range, offset, bytes, total >= kUncachedBytes);
        begin -= range.bytes;
        end -= range.bytes;
        if (end <= 0) break;
      }
      if (total >= kUncachedBytes) EndUncached();
    });
  }

  void CopyStrided(const StridedCopy& copy) override {
    if (copy.bytes == 0) return;
    const int64_t cost = 1 + copy.bytes / kBytesPerOperation;
    ParallelFor(threads, copy.rows, cost, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        std::memcpy(copy.to + row * copy.to_pitch, copy.from + row * copy.from_pitch, copy.bytes);
      }
    });
  }

  void Fill(DataType type, void* to, int64_t count, const void* element) override {
    VisitType(type, [&]<class T>(T value) {
      std::memcpy(&value, element, sizeof value);
      T* out = static_cast<T*>(to);
      ForEach(*this, count, [=](int64_t i) { out[i] = value; });
    });
  }

  void Add(DataType type, const void* a, const void* b, void* out, int64_t count) override {
    VisitAmong<LODFLOW_NUMBER_TYPES>(type, [&]<class T>(T) {
      const T* x = static_cast<const T*>(a);
      const T* y = static_cast<const T*>(b);
      T* sum = static_cast<T*>(out);
      ForEach(*this, count, [=](int64_t i) { sum[i] = x[i] + y[i]; });
    });
  }

  void SumAxis(DataType type, const void* in, AxisSplit axis, double scale, void* out) override {
    VisitAmong<float, double>(type, [&]<class T>(T) {
      const auto sum_strip = [=](int64_t outer, int64_t column, int width) {
        const T* from = static_cast<const T*>(in) + outer * axis.count * axis.inner + column;
        T* to = static_cast<T*>(out) + outer * axis.inner + column;
        if (axis.inner == 1) {
          *to = static_cast<T>(SumRow(from, axis.count) * scale);
        } else {
          SumColumns(from, axis.count, axis.inner, width, scale, to);
        }
      };
      ForEachStrip(*this, axis.outer, axis.inner, axis.count, sum_strip);
    });
  }

  void Multiply(const Product& gemm) override {
    if (PrecisionOf(gemm).accumulator == gemm.type) return Gemm(gemm, allocator(), threads);
    VisitAmong<float16, bfloat16>(gemm.type,
                                  [&]<class T>(T) { WidenedGemm<T>(*this, gemm.WithPitches()); });
  }

  void AddRows(const RowScatter& s, void* table) override {
    const FrequentIds frequent(s);
    PooledVector<double> totals(frequent.ids.size() * s.width);
    VisitAmong<float, double>(s.type, [&]<class T>(T) {
      ForEachStrip(*this, 1, s.width, s.count, [&](int64_t, int64_t column, int width) {
        AddColumns(s, frequent, column, width, totals.data(), static_cast<T*>(table));
      });
    });
  }

  // Each id gets the place of its first occurrence in sorted order, as on the GPU.
  void MergeRows(const RowScatter& s, int64_t* ids, void* rows) override {
    PooledVector<std::pair<int64_t, int64_t>> sorted;
    sorted.reserve(s.count);
    for (int64_t i = 0; i < s.count; ++i) {
      if (s.Takes(s.ids[i])) sorted.emplace_back(s.ids[i], i);
    }
    std::ranges::sort(sorted);
    std::fill_n(ids, s.count, -1);
    PooledVector<int64_t> places(s.count, -1);
    for (int64_t i = 0, first = 0; i < std::ssize(sorted); ++i) {
      if (sorted[i].first != sorted[first].first) first = i;
      ids[first] = sorted[i].first;
      places[sorted[i].second] = first;
    }
    Zero(rows, s.count * s.width * SizeOf(s.type));
    AddRows({s.type, places.data(), s.rows, s.count, s.width, s.count}, rows);
  }
};

}  // namespace

std::unique_ptr<DeviceContext> NewCpuContext() { return std::make_unique<CpuContext>(); }

}  // namespace lodflow
