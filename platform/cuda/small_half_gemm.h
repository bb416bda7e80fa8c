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

/// Activates and stores sums that have their bias. A kernel runs so briefly that its code is never
/// in the cache, so this has no branch.
template <class Half, bool kGelu>
__device__ void Finish(const HalfGemm& gemm, int64_t at, Run sums, bool exists = true) {
  const float least = gemm.activation == HalfGemm::Activation::kRelu ? 0 : -INFINITY;
  for (float& x : sums.values) x = kGelu ? TanhGelu::Of(x) : x < least ? least : x;
  const uint2 words = sums.Packed<Half>();
  const bool widens = gemm.result == DataType::kFloat32;
  if (exists && widens) sums.Store(static_cast<float*>(gemm.c) + at);
  if (exists && !widens) *reinterpret_cast<uint2*>(static_cast<uint16_t*>(gemm.c) + at) = words;
}

/// Gives what `choose` does for the GEMM's Half and kGelu.
template <class Choose>
auto ForEpilogue(const HalfGemm& gemm, const Choose& choose) {
  const auto with = [&](auto half) {
    return gemm.activation == HalfGemm::Activation::kGelu ? choose(half, std::true_type())
                                                          : choose(half, std::false_type());
  };
  return gemm.operands == DataType::kFloat16 ? with(Float16()) : with(BFloat16());
}

}  // namespace lodflow::cuda
