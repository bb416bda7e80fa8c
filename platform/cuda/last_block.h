// The last-block (threadfence) reduction. Blocks write their partial sums to memory, and the last
// to finish adds them up in a fixed order. That saves a launch, and unlike atomic additions always
// gives the same bits.
#pragma once

namespace lodflow::cuda {

/// True in the last of `blocks` blocks to call this with one counter, which is then 0 again. That
/// block can read with __ldcg what the others have written.
__device__ inline bool IsLastBlock(unsigned* counter, unsigned blocks) {
  __threadfence();
  __syncthreads();
  const bool leads = threadIdx.x == 0 && threadIdx.y == 0;
  const bool last = __syncthreads_or(leads && atomicInc(counter, blocks - 1) == blocks - 1) != 0;
  if (last) __threadfence();
  return last;
}

}  // namespace lodflow::cuda
