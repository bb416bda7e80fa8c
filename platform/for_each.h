// Loops that are written once and run on either device:
//
//   ForEach(device, count, LODFLOW_LAMBDA(int64_t i) { y[i] = 2 * x[i]; });
//
// Iterations must be independent, and must not throw. This file is the CPU's version, and says what
// each loop does; the GPU's is in cuda/for_each.h.
#pragma once

#ifdef __CUDACC__
#include "platform/cuda/for_each.h"
#else

#include <algorithm>
#include <cstdint>

#include "platform/cpu/threads.h"
#include "platform/device_context.h"
#include "platform/host_device.h"

#ifdef __clang__
#define LODFLOW_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define LODFLOW_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace lodflow {
inline namespace LODFLOW_TARGET {

inline constexpr bool kOnGpu = false;

/// Calls `body(i)` for each i in [0, count).
template <class Body>
void ForEach(DeviceContext& device, int64_t count, const Body& body) {
  ParallelFor(device.threads, count, 1, [&](int64_t begin, int64_t end) {
    const Body local = body;  // The compiler can see that no store changes a local's captures.
    LODFLOW_INDEPENDENT
    for (int64_t i = begin; i < end; ++i) local(i);
  });
}

inline constexpr int kStripWidth = 64;

/// Cuts each of `items` into strips of at most kStripWidth columns, and calls
/// `body(item, first_column, width)`. For work that walks down about `depth` rows: the CPU gets a
/// strip to vectorise, and the GPU one column for each thread.
template <class Body>
void ForEachStrip(DeviceContext& device, int64_t items, int64_t columns, int64_t depth,
                  const Body& body) {
  const int64_t strips = (columns + kStripWidth - 1) / kStripWidth;
  const int64_t cost = std::min<int64_t>(columns, kStripWidth) * depth;
  ParallelFor(device.threads, items * strips, cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i % strips * kStripWidth;
      body(i / strips, first, static_cast<int>(std::min<int64_t>(kStripWidth, columns - first)));
    }
  });
}

/// The workers that share a row: one on the CPU, a warp on the GPU. Each takes its columns with
/// `for (int64_t j = team.lane; j < n; j += Team::kSize)`, and all must reach every Reduce.
struct Team {
  static constexpr int kSize = 1;
  static constexpr int lane = 0;

  /// Combines one value from each worker, and gives all of them the result.
  template <class T, class Combine>
  T Reduce(T value, const Combine& /*combine*/) const {
    return value;
  }
  template <class T>
  T Sum(T value) const {
    return value;
  }
  /// Lets each worker read what the others have written. All must reach it.
  void Sync() const {}
};

/// Calls `body(row, team)` for each row. A row costs about `cost` simple operations.
template <class Body>
void ForEachRow(DeviceContext& device, int64_t rows, int64_t cost, const Body& body) {
  ParallelFor(device.threads, rows, cost, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row, Team{});
  });
}

}  // namespace LODFLOW_TARGET
}  // namespace lodflow

#endif
