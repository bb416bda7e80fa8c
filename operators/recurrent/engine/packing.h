// Sequence packing for cluster_kernel.h, by longest-processing-time-first scheduling.
#pragma once

#include "operators/recurrent/engine/cuda/launch.h"
#include "operators/recurrent/engine/workspace.h"

namespace lodflow::recurrent {

/// Lays sorted sequences end to end in the packs of some clusters, so that all clusters finish at
/// about the same time. Returns ClusterLaunch::segments.
PooledVector<Segment> PackSequences(std::span<const Sequence> sequences, int clusters, int packs);

}  // namespace lodflow::recurrent
