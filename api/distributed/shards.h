// Cutting a batch into a *shard* for each rank: whole sequences, in their order, with about equally
// many tokens.
#pragma once

#include <cstdint>

#include "framework/lod_tensor.h"
#include "framework/program.h"

namespace lodflow {

/// The batch with views of one rank's shard in place of `sharded`. A shard may be empty. A tensor
/// without a LoD must have a row for each sequence, or for each element of a level of another feed.
Batch ShardOf(const Batch& batch, const Names& sharded, int rank, int ranks);

/// A hash of what `digest` stands for, and then these bytes.
uint64_t DigestWith(uint64_t digest, const void* data, size_t bytes);

/// A hash of the names, shapes and LoDs, and of the first bytes of the tensors on the host.
uint64_t DigestOf(const Batch& batch);

}  // namespace lodflow
