// For kernels that walk down the rows of sequences.
#pragma once

#include <algorithm>
#include <span>

#include "framework/context.h"
#include "platform/cpu/offsets.h"
#include "platform/for_each.h"

#ifdef __CUDACC__
#include "platform/cuda/dependent_launch.h"
#endif

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// Runs of rows, each of which is work for one thread or warp.
struct Runs {
  const int64_t* offsets;
  int64_t count;
  int64_t rows;
  /// Whether the offsets are on the host. For a single pass, a GPU is quicker without an upload.
  bool on_host = false;
};

/// Sequences cut into pieces, so that a long one does not hold up the rest.
struct Pieces {
  static constexpr int64_t kMaxRows = kOnGpu ? 128 : 256;

  static bool Needed(std::span<const int64_t> offsets) {
    return simd::LongestStep(offsets) > 2 * kMaxRows;
  }

  // The three lists go to the device as one.
  Pieces(Context& ctx, std::span<const int64_t> offsets) {
    PooledVector<int64_t> lists(offsets.size());
    for (size_t i = 1; i < offsets.size(); ++i) {
      lists[i] = lists[i - 1] + (offsets[i] - offsets[i - 1] + kMaxRows - 1) / kMaxRows;
    }
    const int64_t count = lists.back();
    const int64_t sequences = std::ssize(offsets) - 1;
    const int64_t at_owners = sequences + 1;
    const int64_t at_starts = at_owners + count;
    lists.resize(at_starts + count + 1, offsets.back());
    for (int64_t i = 0; i < sequences; ++i) {
      for (int64_t piece = lists[i]; piece < lists[i + 1]; ++piece) {
        lists[at_owners + piece] = i;
        lists[at_starts + piece] = offsets[i] + (piece - lists[i]) * kMaxRows;
      }
    }
    const int64_t* uploaded = ctx.Upload(lists);
    of_sequences = {uploaded, sequences, count};
    owners = uploaded + at_owners;
    rows = {uploaded + at_starts, count, offsets.back()};
  }

  Runs rows;
  Runs of_sequences;  // Its "rows" are pieces.
  const int64_t* owners;
};

/// Some columns of one run.
struct Strip {
  int64_t run;
  int64_t length;
  int64_t pitch;
  int64_t in_x;    // The position of its first element in X.
  int64_t in_out;  // And that of its result in Out.
  int width;
};

template <class Body>
struct StripOfRun {
  const int64_t* offsets;
  int64_t pitch;
  Body body;

  LODFLOW_DEVICE void operator()(int64_t run, int64_t column, int width) const {
    const int64_t row = offsets[run];
    body(Strip{run, offsets[run + 1] - row, pitch, row * pitch + column, run * pitch + column,
               width});
  }
};

#ifdef __CUDACC__
inline constexpr int kStripThreads = 64;

// Without the bounds, ptxas would save registers by waiting for each load before the next.
template <class Body>
__global__ void __launch_bounds__(kStripThreads, 8)
    StripsKernel(Range runs, const __grid_constant__ StripOfRun<Body> strips) {
  cuda::BeginChunk();
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t run = runs.begin + i / strips.pitch;
  if (run < runs.end) strips(run, i % strips.pitch, 1);
  cuda::EndChunk();
}

// If there are many offsets on the host, a small chunk goes first, so that the GPU works while the
// rest are copied.
template <class Body>
void ForEachStripOf(DeviceContext& device, Runs runs, int64_t pitch, Body body) {
  constexpr int64_t kMany = 8192;
  const int64_t cut = runs.on_host && runs.count >= kMany ? runs.count / 6 : runs.count;
  for (const Range chunk : {Range{0, cut}, Range{cut, runs.count}}) {
    if (chunk.size() * pitch == 0) continue;
    const int64_t* offsets = runs.offsets;
    if (runs.on_host) {
      const int64_t bytes = (chunk.size() + 1) * sizeof(int64_t);
      offsets = static_cast<const int64_t*>(cuda::Staged(device, offsets + chunk.begin, bytes)) -
                chunk.begin;
    }
    cuda::LaunchChunk(device, chunk.begin > 0, StripsKernel<Body>,
                      (chunk.size() * pitch - 1) / kStripThreads + 1, kStripThreads, chunk,
                      StripOfRun<Body>{offsets, pitch, body});
  }
}
#else
/// Calls `work(run)` for each, where a row costs about `cost`. A thread takes the runs that start
/// in its share of the rows.
template <class Work>
void ForEachRun(DeviceContext& device, Runs runs, int64_t cost, const Work& work) {
  const std::span starts(runs.offsets, runs.count);
  ParallelFor(device.threads, runs.rows + 1, cost, [&](int64_t begin, int64_t end) {
    for (int64_t run = std::ranges::lower_bound(starts, begin) - starts.begin();
         run < runs.count && starts[run] < end; ++run) {
      work(run);
    }
  });
}

template <class Body>
void ForEachStripOf(DeviceContext& device, Runs runs, int64_t pitch, Body body) {
  const StripOfRun<Body> strip = {runs.offsets, pitch, body};
  ForEachRun(device, runs, pitch, [&](int64_t run) {
    for (int64_t first = 0; first < pitch; first += kStripWidth) {
      strip(run, first, static_cast<int>(std::min<int64_t>(kStripWidth, pitch - first)));
    }
  });
}
#endif

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
