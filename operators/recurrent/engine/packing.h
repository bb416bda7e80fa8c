#pragma once

#include "operators/recurrent/engine/cuda/launch.h"
#include "operators/recurrent/engine/workspace.h"

namespace lodflow::recurrent {

/// Lays sorted sequences end to end on the tracks of some clusters, so that all clusters finish at
/// about the same time. Returns ClusterLaunch::legs.
PooledVector<Segment> LayTracks(std::span<const Sequence> sequences, int clusters, int tracks);

}  // namespace lodflow::recurrent
