// What the grouped GEMM kernels share. One launch does several GEMMs. A block has a square tile of
// one result, and where the tiles are few, several blocks divide its k (split-K).
#pragma once

#include <algorithm>

#include "platform/cuda/primitives.h"

namespace lodflow::cuda {

struct Task : Product {
  int first_block;
  int splits;  ///< This many blocks work on a tile, each over `depth` values of k.
  int depth;
  unsigned* counters;
  float* partial;
};

struct Tasks {
  /// The one that this block works on.
  __device__ const Task& Own() const {
    int mine = 0;
    while (mine + 1 < count && blockIdx.x >= all[mine + 1].first_block) ++mine;
    return all[mine];
  }

  Task all[kMaxMerged];
  int count;
  int blocks;
};

/// A block's part of its task.
struct Assignment {
  __device__ Assignment(const Task& p, int size)
      : tile((blockIdx.x - p.first_block) / p.splits),
        split((blockIdx.x - p.first_block) % p.splits),
        first_k(split * p.depth),
        end_k(min(first_k + p.depth, static_cast<int>(p.k))) {
    const int across = (static_cast<int>(p.n) + size - 1) / size;
    top = tile / across * size;
    left = tile % across * size;
  }

  int tile, split;
  int first_k, end_k;
  int top, left;
};

inline int64_t CeilOf(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t TilesOf(const Product& p, int size) { return CeilOf(p.m, size) * CeilOf(p.n, size); }

/// Cuts GEMMs into tiles of `size`, and k at multiples of 128. How one is cut depends on its shape
/// alone, and so do its bits. `partial` gets the memory for the partial sums.
inline Tasks CutIntoTasks(DeviceContext& device, std::span<const Product> gemms, int size,
                          Buffer& partial) {
  constexpr int kEnoughBlocks = kCounters / kMaxMerged;
  constexpr int kMaxSplits = 32;
  constexpr int kStep = 128;
  Tasks tasks = {};
  int64_t floats[kMaxMerged + 1] = {};
  for (const Product& p : gemms) {
    const int64_t tiles = TilesOf(p, size);
    const int64_t steps = std::max<int64_t>(CeilOf(p.k, kStep), 1);
    const int64_t wanted =
        steps <= 2 ? 1 : std::clamp<int64_t>(kEnoughBlocks / tiles, 1, kMaxSplits);
    const int64_t each = CeilOf(steps, wanted);
    const auto splits = static_cast<int>(CeilOf(steps, each));
    const int i = tasks.count++;
    tasks.all[i] = {p, tasks.blocks, splits, static_cast<int>(each * kStep),
                    CountersOf(device) + i * kEnoughBlocks};
    tasks.blocks += tiles * splits;
    floats[i + 1] = floats[i] + (splits > 1 ? tiles * splits * size * size : 0);
  }
  if (floats[tasks.count] > 0) {
    partial = device.allocator().Allocate(floats[tasks.count] * sizeof(float));
    for (int i = 0; i < tasks.count; ++i) tasks.all[i].partial = partial.data<float>() + floats[i];
  }
  return tasks;
}

}  // namespace lodflow::cuda
