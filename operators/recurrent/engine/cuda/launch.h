// The arguments of the engine's kernels, and the layout that the host and they agree on.
#pragma once

#include "operators/recurrent/engine/cell.h"

namespace lodflow::recurrent {

inline constexpr int kWarp = 32;
inline constexpr int kMaxJobs = 2;

/// A job with its Workspace.
struct SteppedJob : Recurrence {
  const Sequence* sequences;
  void* state;
  void* operands[kMaxStages];
  long long pitch;        ///< Of the rows of `state` and `operands`.
  long long state_units;  ///< From one state to the next in a row.
  void* sums;
  long long sums_pitch;  ///< The same for every stage, as block groups may be at different ones.
};

inline constexpr int kStepWarps = 8;
/// Outside a cluster, a warp runs this many units of a sequence at a time: a *warp tile*.
inline constexpr int kWarpUnits = 4 * kWarp;

/// One stage of one step. blockIdx.z is the job.
struct StepLaunch {
  SteppedJob jobs[kMaxJobs];
  long long running;
  long long step;
  int stage;
  int splits;  ///< 1, or 0 if the sums are zeros.
};

/// In grid_kernel.h a block holds a tile of each stage's matrix, with kTileColumns columns and
/// TileDepth rows. It stages the operands of kTileRows sequences at a time.
inline constexpr int kTileColumns = 128;
inline constexpr int kTileRows = 32;
constexpr int TileDepth(const Stage& stage) {
  return stage.operands * stage.sums < 4 ? 64 * stage.operands * stage.sums : 256;
}
/// The shared memory for the double buffer of staged operands.
inline constexpr int kTileFloats = 2 * kTileRows * (256 + 16);

/// A thread fetches one vec4 of the staged rows `first`, `first + stride` and so on. Threads that
/// are too few for a whole row fetch none, since two copies to one place are undefined.
struct FetchedRows {
  constexpr FetchedRows(unsigned thread, int depth)
      : first(static_cast<int>(thread / (depth / 4))), stride(kStepWarps * kWarp / (depth / 4)) {
    if (stride * (depth / 4) < kStepWarps * kWarp && first == stride) first = kTileRows;
  }
  int first;
  int stride;
};

/// In column_kernel.h a block has one or two groups of kUnitGroup units, and multiplies
/// kColumnRows rows at once.
inline constexpr int kUnitGroup = 8;
inline constexpr int kColumnRows = 4;
inline constexpr int kMaxColumnRows = kStepWarps * kWarp / (2 * kUnitGroup);
/// The padded length of an operand with this many values.
constexpr int ColumnDepth(int values) { return (values + 4 * kWarp - 1) / (4 * kWarp) * 4 * kWarp; }

/// Some steps of some jobs. blockIdx is (block of the group, block group, job), and group g of G
/// has the sequences g, g + G and so on.
struct GridLaunch {
  SteppedJob jobs[kMaxJobs];
  long long first_step;
  long long end_step;
  int sequences;  ///< Those that run at the first step.
  int unit_groups;
  /// A counter for each block group, at 0, and kCounterPitch apart.
  unsigned* counters;
};
inline constexpr int kCounterPitch = 32;

/// One sequence of a *pack*: a list of sequences that one warp of each block runs, end to end.
struct Segment {
  int row;  ///< That of its first step.
  int length;
  int index;
  int next;   ///< The following segment, or -1.
  int steps;  ///< In a pack's first segment: the length of the whole pack.
};

inline constexpr int kFewSegments = 96;

/// In a cluster, a stage has up to four operands and sums. Three are padded to four.
constexpr int Padded(int count) { return count == 3 ? 4 : count; }

/// The gap after each slice of an operand, which starts the next one in other banks of shared
/// memory.
inline constexpr int kSliceGapBytes = 16;
/// The two mbarriers of an Exchange.
inline constexpr int kBarrierBytes = 16;

/// All steps of some jobs over the same sequences. blockIdx.y is the job. A block of a cluster has
/// kWarp of the units, and as many warps as the cluster has blocks.
struct ClusterLaunch {
  Recurrence jobs[kMaxJobs];
  /// The first segment of each pack, longest first within a cluster, and then the others.
  const Segment* segments;
  /// The segments if `segments` is null, which saves a small batch the upload.
  Segment few_segments[kFewSegments];
  int packs;  ///< In each cluster.
  int blocks;
  int operand_pitch;  ///< From one pack's operand to the next, in values of the operand type.
};

}  // namespace lodflow::recurrent
