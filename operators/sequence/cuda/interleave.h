// sequence_concat's copies on a GPU, as one launch with a block for each sequence. A block finds
// its rows from the offsets, which it reads from the host's memory. For thousands of sequences, the
// host would take longer to list the copies than the GPU to make them.
#pragma once

#include <span>

#include "platform/cpu/offsets.h"
#include "platform/cuda/primitives.h"
#include "platform/for_each.h"

namespace lodflow {

struct Interleaving {
  static constexpr int kMaxParts = 4;

  const int64_t* offsets[kMaxParts];
  uint4* parts[kMaxParts];
  uint4* joined;
  int count;
  int row_words;
  bool inwards;
};

static __global__ void InterleaveKernel(const __grid_constant__ Interleaving job) {
  constexpr int kThreadWords = 8;
  __shared__ int64_t bounds[Interleaving::kMaxParts][2];
  if (threadIdx.x < 2 * job.count) {
    const int k = threadIdx.x / 2, side = threadIdx.x % 2;
    bounds[k][side] = job.offsets[k][blockIdx.x + side] * job.row_words;
  }
  __syncthreads();
  uint4* joined = job.joined;
  for (int k = 0; k < job.count; ++k) joined += bounds[k][0];
  for (int k = 0; k < job.count; ++k) {
    const auto words = static_cast<int>(bounds[k][1] - bounds[k][0]);
    uint4* part = job.parts[k] + bounds[k][0];
    const uint4* from = job.inwards ? part : joined;
    uint4* to = job.inwards ? joined : part;
    joined += words;
    for (int i = threadIdx.x; job.parts[k] != nullptr && i < words;
         i += kThreadWords * kBlockThreads) {
      uint4 values[kThreadWords];
#pragma unroll
      for (int w = 0; w < kThreadWords; ++w) {
        if (i + w * kBlockThreads < words) values[w] = from[i + w * kBlockThreads];
      }
#pragma unroll
      for (int w = 0; w < kThreadWords; ++w) {
        if (i + w * kBlockThreads < words) to[i + w * kBlockThreads] = values[w];
      }
    }
  }
}

/// Returns false, having done nothing, unless the sequences suit a block each.
inline bool Interleave(DeviceContext& device, std::span<const std::span<const int64_t>> offsets,
                       std::span<std::byte* const> parts, std::byte* joined, int64_t row_bytes,
                       bool inwards) {
  constexpr int64_t kLeastBytes = 16 << 10, kMostBytes = 512 << 10, kLeastSequences = 1024;
  const int64_t sequences = std::ssize(offsets[0]) - 1;
  if (parts.size() > Interleaving::kMaxParts || sequences < kLeastSequences) return false;
  uintptr_t bits = reinterpret_cast<uintptr_t>(joined) | row_bytes;
  int64_t rows = 0, longest = 0;
  for (size_t k = 0; k < parts.size(); ++k) {
    bits |= reinterpret_cast<uintptr_t>(parts[k]);
    rows += offsets[k].back();
    longest += simd::LongestStep(offsets[k]);
  }
  if (bits % sizeof(uint4) != 0 || rows * row_bytes < kLeastBytes * sequences ||
      longest * row_bytes > kMostBytes)
    return false;

  Interleaving job = {.joined = reinterpret_cast<uint4*>(joined),
                      .count = static_cast<int>(parts.size()),
                      .row_words = static_cast<int>(row_bytes / sizeof(uint4)),
                      .inwards = inwards};
  for (int k = 0; k < job.count; ++k) {
    job.parts[k] = reinterpret_cast<uint4*>(parts[k]);
    job.offsets[k] = static_cast<const int64_t*>(
        cuda::Staged(device, offsets[k].data(), offsets[k].size_bytes()));
  }
  InterleaveKernel<<<sequences, kBlockThreads, 0, StreamOf(device)>>>(job);
  CheckLaunch();
  return true;
}

}  // namespace lodflow
