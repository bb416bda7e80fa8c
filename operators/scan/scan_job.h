// A LinearScan (linear_scan.h), bound to memory. This file needs no standard header, so that NVRTC
// can compile it.
#pragma once

namespace lodflow::scan {

/// The axes of the grid. A GPU's threads, or a CPU's SIMD lanes, lie along the last. Each loops
/// over the inner one.
enum Axis { kOuter, kInner, kLanes, kAxes };

/// The most views of each kind.
inline constexpr int kMaxViews = 24;

/// The chunks of a sequence follow each other.
struct Chunk {
  long long row;         ///< That of its first step.
  long long checkpoint;  ///< That of its first segment.
  long long sequence;    ///< Its row in the first and last states.
  int length;
  /// How many of its sequence's chunks the job runs before it, and after it.
  int before;
  int after;
};

/// The first element of a view. Without data, it reads as zeros, and is not written.
struct Rows {
  void* data = nullptr;
  long long pitch = 0;
  /// From one tile's partial sums to the next one's.
  long long partial_pitch = 0;
};

enum class Phase { kSummarize, kCombine, kRun };

struct ScanJob {
  const Chunk* chunks;
  long long chunk_count;
  long long row_step;  ///< From the row of one step to that of the next.
  bool backward;
  Phase phase;

  Rows loads[kMaxViews];
  Rows constants[kMaxViews];
  Rows cotangents[kMaxViews];
  /// The outputs, or the gradients of the loads.
  Rows stores[kMaxViews];
  /// What is carried into each sequence and out of it.
  Rows first[kMaxViews];
  Rows last[kMaxViews];

  // These have whole grids, and may be null. The first two are, if no sequence has several chunks.
  void* summaries;           ///< [chunks, carried values and entries]
  void* starts;              ///< [chunks, carried values]
  void* checkpoints;         ///< [segments, states]
  void* constant_gradients;  ///< [chunks, constants]
};

/// A summary is used only if it gives a finite state, and no entry is larger than this. Otherwise
/// the chunk's steps are run in order. So gates whose product overflows, cancellation in an
/// unstable recurrence, and a NaN that a later step discards all end as they do in the loop. Growth
/// on the diagonal would compound from chunk to chunk.
constexpr float LargestEntry(bool on_diagonal) { return on_diagonal ? 1 : 1024; }

}  // namespace lodflow::scan
