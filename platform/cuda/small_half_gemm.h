// What the two kernels for a GEMM in a KernelChain share. A block of either fetches its first
// weights while the kernel before it still runs.
#pragma once

#include "platform/cuda/half_gemm.h"
#include "platform/cuda/half_run.h"

namespace lodflow::cuda {

/// Only if IsHopper.
void MultiplyOnWarpgroups(KernelChain& chain, const HalfGemm& gemm);

template <class Tiles>
int64_t BlocksOf(const HalfGemm& gemm) {
  return ((gemm.m - 1) / Tiles::kRows + 1) * ((gemm.n - 1) / Tiles::kColumns + 1);
}

/// Activates and stores sums that have their bias.
__device__ inline void Finish(const HalfGemm& gemm, int row, int column, Run sums) {
  for (float& x : sums.values) {
    if (gemm.activation == HalfGemm::Activation::kGelu) x = TanhGelu::Of(x);
    if (gemm.activation == HalfGemm::Activation::kRelu && x < 0) x = 0;
  }
  sums.Store(gemm.result, gemm.c, row * gemm.n + column);
}

}  // namespace lodflow::cuda
