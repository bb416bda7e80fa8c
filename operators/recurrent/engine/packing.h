// Sequence packing for the kernels that run on clusters.
#pragma once

#include "operators/recurrent/engine/cuda/mma_layout.h"
#include "operators/recurrent/engine/workspace.h"

namespace lodflow::recurrent {

/// Lays sorted sequences end to end in the packs of some clusters, so that all clusters finish at
/// about the same time (longest processing time first). Returns ClusterLaunch::segments.
PooledVector<Segment> PackSequences(std::span<const Sequence> sequences, int clusters, int packs);

/// About how many steps the longest of so many packs has, for sequences with `rows` in all.
int64_t StepsOf(std::span<const Sequence> sequences, int64_t rows, int64_t packs);

/// Packs that are equally long, since a sequence may begin in one and end in the next (McNaughton's
/// wrap-around rule). Returns MmaLaunch::pieces. There are fewer handovers than packs.
PooledVector<Piece> WrapSequences(std::span<const Sequence> sequences, int64_t rows, int packs);
/// The steps of each of those packs.
int64_t WrappedSteps(std::span<const Sequence> sequences, int64_t rows, int64_t packs);

}  // namespace lodflow::recurrent
