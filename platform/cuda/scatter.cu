// A deterministic scatter-add, by sorting and a segmented sum. A stable sort brings equal ids
// together, and the threads of the first of them add up all. So there are no atomics, and the
// result's bits never vary. In a long run of one id, other threads first add up whole pieces.
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "platform/cuda/primitives.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

struct SortedIds {
  static constexpr int kPiece = 32;

  /// Whether place `i` is the first of an id that is taken.
  __device__ bool Leads(int64_t i) const {
    return keys[i] != none && (i == 0 || keys[i - 1] != keys[i]);
  }

  /// Whether the kPiece places from `i` on are a piece that has been added up.
  __device__ bool BeginsPiece(int64_t i) const {
    return pieces != nullptr && i % kPiece == 0 && i + kPiece <= count && keys[i] != none &&
           keys[i] == keys[i + kPiece - 1];
  }

  /// In double, so that rounding does not grow with the number of equal ids.
  template <class T>
  __device__ T Sum(T start, int64_t first, const T* rows, int64_t column, int64_t width) const {
    double sum = start;
    for (int64_t i = first; i < count && keys[i] == keys[first];) {
      const bool whole = BeginsPiece(i);
      sum += whole ? pieces[i / kPiece * width + column] : rows[sources[i] * width + column];
      i += whole ? kPiece : 1;
    }
    return static_cast<T>(sum);
  }

  const uint64_t* keys;
  const uint64_t* sources;
  int64_t count;
  uint64_t none;
  double* pieces = nullptr;
};

SortedIds Sort(DeviceContext& device, const RowScatter& scatter, Buffer& memory) {
  const RowScatter s = scatter;
  memory = device.allocator().Allocate(4 * s.count * sizeof(uint64_t));
  uint64_t* keys = memory.data<uint64_t>();
  uint64_t* sources = keys + s.count;
  uint64_t* sorted_keys = sources + s.count;
  uint64_t* sorted_sources = sorted_keys + s.count;
  ForEach(
      device, s.count, LODFLOW_LAMBDA(int64_t i) {
        keys[i] = s.Takes(s.ids[i]) ? s.ids[i] : s.height;
        sources[i] = i;
      });

  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    const int bits = std::bit_width(static_cast<uint64_t>(s.height) | 1);
    CheckCuda(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, sources,
                                              sorted_sources, s.count, 0, bits, StreamOf(device)),
              "sort");
  };
  sort(nullptr);  // Only asks for the size of the scratch memory.
  sort(device.allocator().Allocate(bytes).data());
  return {sorted_keys, sorted_sources, s.count, static_cast<uint64_t>(s.height)};
}

// Without `merged_ids`, `out` is the table.
template <class T>
void SumRuns(DeviceContext& device, const RowScatter& scatter, int64_t* merged_ids, T* out) {
  if (scatter.count == 0) return;
  Buffer memory, pieces;
  SortedIds sorted = Sort(device, scatter, memory);
  const T* rows = static_cast<const T*>(scatter.rows);
  const int64_t width = scatter.width;
  if (const int64_t count = sorted.count / SortedIds::kPiece; count >= 8) {
    pieces = device.allocator().Allocate(count * width * sizeof(double));
    sorted.pieces = pieces.data<double>();
    ForEachStrip(
        device, count, width, 1, LODFLOW_LAMBDA(int64_t piece, int64_t column, int) {
          const int64_t first = piece * SortedIds::kPiece;
          if (!sorted.BeginsPiece(first)) return;
          double sum = 0;
          for (int k = 0; k < SortedIds::kPiece; ++k)
            sum += rows[sorted.sources[first + k] * width + column];
          sorted.pieces[piece * width + column] = sum;
        });
  }
  ForEachStrip(
      device, sorted.count, width, 1, LODFLOW_LAMBDA(int64_t i, int64_t column, int) {
        const bool leads = sorted.Leads(i);
        if (merged_ids != nullptr) {
          if (column == 0) merged_ids[i] = leads ? static_cast<int64_t>(sorted.keys[i]) : -1;
          out[i * width + column] = leads ? sorted.Sum(T(0), i, rows, column, width) : T(0);
        } else if (leads) {
          T& total = out[sorted.keys[i] * width + column];
          total = sorted.Sum(total, i, rows, column, width);
        }
      });
}

}  // namespace

void ScatterRows(DeviceContext& device, const RowScatter& scatter, int64_t* merged_ids, void* out) {
  VisitAmong<float, double>(scatter.type, [&]<class T>(T) {
    SumRuns(device, scatter, merged_ids, static_cast<T*>(out));
  });
}

}  // namespace lodflow::cuda
