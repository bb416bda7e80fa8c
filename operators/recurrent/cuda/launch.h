// The arguments of the engine's kernels, and the layout that the host and they agree on.
#pragma once

#include "operators/recurrent/cell.h"

namespace lodflow::recurrent {

inline constexpr int kStepThreads = 256;

/// One stage of one step, with a thread for each unit of each running sequence.
struct StepLaunch {
  Recurrence job;
  const Sequence* sequences;
  long long running;
  long long step;
  const void* sums;  ///< Null for zeros.
  void* state;
  void* next;
  long long pitch;        ///< Of the rows of `state` and `next`.
  long long state_units;  ///< From one state to the next in a row.
};

/// A block of a cluster has this many of the units, and a warp for each block.
inline constexpr int kWarp = 32;

/// A sequence on a *track*: a list of sequences that one warp of each block runs, end to end.
struct Leg {
  int row;  ///< That of its first step.
  int length;
  int index;
  int next;   ///< The following leg, or -1.
  int steps;  ///< In a track's first leg: the length of the whole track.
};

inline constexpr int kMostJobs = 2;
inline constexpr int kFewLegs = 32;

/// All steps of some jobs over the same sequences. blockIdx.y is the job.
struct ClusterLaunch {
  Recurrence jobs[kMostJobs];
  /// The first leg of each track, longest first within a cluster, and then the others.
  const Leg* legs;
  /// The legs if `legs` is null, which saves a small batch the upload.
  Leg few_legs[kFewLegs];
  int tracks;  ///< In each cluster.
  int blocks;
  int operand_floats;  ///< The shared memory that one track's operand takes.
};

}  // namespace lodflow::recurrent
