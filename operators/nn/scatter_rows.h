#pragma once

#include <cstdint>

#include "platform/for_each.h"

#ifdef __CUDACC__
#include <bit>
#include <cub/device/device_radix_sort.cuh>
#endif

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// table[ids[i]] += rows[i], for each i < count whose id is inside the table and is not `skip`.
/// Equal ids are added in their order, on either device, so the result's bits never vary.
template <class T>
struct RowScatter {
  const int64_t* ids;
  const T* rows;
  int64_t count;
  T* table;
  int64_t height;
  int64_t width;
  int64_t skip;

  LODFLOW_DEVICE bool Takes(int64_t id) const { return id >= 0 && id < height && id != skip; }
};

#ifdef __CUDACC__

// A stable sort brings equal ids together, and the threads of the first of them add up all.
template <class T>
void ScatterAddRows(DeviceContext& device, RowScatter<T> s) {
  if (s.count == 0) return;
  const Buffer lists = device.allocator().Allocate(4 * s.count * sizeof(uint64_t));
  uint64_t* keys = lists.data<uint64_t>();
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

  ForEachStrip(
      device, s.count, s.width, 1, LODFLOW_LAMBDA(int64_t first, int64_t column, int) {
        const uint64_t id = sorted_keys[first];
        if (id == static_cast<uint64_t>(s.height) || (first > 0 && sorted_keys[first - 1] == id))
          return;
        T sum = s.table[id * s.width + column];
        for (int64_t i = first; i < s.count && sorted_keys[i] == id; ++i) {
          sum += s.rows[sorted_sources[i] * s.width + column];
        }
        s.table[id * s.width + column] = sum;
      });
}

#else

template <class T>
void ScatterAddRows(DeviceContext& device, RowScatter<T> s) {
  ForEachStrip(device, 1, s.width, s.count, [=](int64_t, int64_t column, int width) {
    for (int64_t i = 0; i < s.count; ++i) {
      if (!s.Takes(s.ids[i])) continue;
      T* to = s.table + s.ids[i] * s.width + column;
      for (int j = 0; j < width; ++j) to[j] += s.rows[i * s.width + column + j];
    }
  });
}

#endif

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
