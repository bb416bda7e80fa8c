// A grid-wide arrive/wait barrier, and cp.async copies, for the persistent kernels. A *block group*
// is the blocks that meet at one barrier. A cooperative launch keeps them all resident, so that
// none waits for a block that has yet to start.
#pragma once

#include "operators/recurrent/engine/cuda/access.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 800

/// A barrier for the blocks of a group. What they wrote before Arrive can be read after Wait.
class GridBarrier {
 public:
  __device__ explicit GridBarrier(const GridLaunch& launch)
      : counter_(launch.counters + (blockIdx.z * gridDim.y + blockIdx.y) * kCounterPitch) {}

  __device__ void Arrive() {
    arrivals_ += gridDim.x;
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter_) : "memory");
    }
  }

  __device__ void Wait() const {
    if (threadIdx.x == 0) {
      for (unsigned seen = arrivals_ - 1; static_cast<int>(seen - arrivals_) < 0;) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter_) : "memory");
      }
    }
    __syncthreads();
  }

 private:
  unsigned* counter_;
  unsigned arrivals_ = 0;
};

/// Starts to copy up to four floats from L2 to shared memory. The rest of the four become zeros.
__device__ inline void FetchVec4(unsigned to, const float* from, int count) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(4 * count)
               : "memory");
}

/// Returns when all that the block has fetched is there.
__device__ inline void AwaitFetches() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

#endif

}  // namespace lodflow::recurrent
