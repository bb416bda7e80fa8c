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
  /// The one that a block works on.
  __device__ const Task& Of(unsigned block) const {
    int mine = 0;
    while (mine + 1 < count && block >= all[mine + 1].first_block) ++mine;
    return all[mine];
  }

  Task all[kMaxMerged];
  int count;
  int blocks;
};

/// A block's part of its task.
struct Assignment {
  __device__ Assignment(const Task& p, int size, unsigned block)
      : tile((block - p.first_block) / p.splits),
        split((block - p.first_block) % p.splits),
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

struct TaskSizes {
  int tile;
  /// The fewest values of k that are worth a block of their own.
  int least_depth = 128;
};

inline constexpr int kEnoughBlocks = kCounters / kMaxMerged;

/// The values of k that each block of a tile takes, which is a multiple of 128.
inline int64_t DepthOf(const Product& p, TaskSizes sizes) {
  constexpr int kMaxSplits = 32;
  constexpr int kStep = 128;
  const int64_t steps = std::max<int64_t>(CeilOf(p.k, kStep), 1);
  const int64_t most = std::clamp<int64_t>(steps * kStep / sizes.least_depth, 1, kMaxSplits);
  const int64_t wanted = std::clamp<int64_t>(kEnoughBlocks / TilesOf(p, sizes.tile), 1, most);
  return CeilOf(steps, steps <= 2 ? 1 : wanted) * kStep;
}
inline int SplitsOf(const Product& p, TaskSizes sizes) {
  return static_cast<int>(std::max<int64_t>(CeilOf(p.k, DepthOf(p, sizes)), 1));
}

/// How a GEMM is cut depends on its shape alone, and so do its bits. `partial` gets the memory for
/// the partial sums.
inline Tasks CutIntoTasks(DeviceContext& device, std::span<const Product> gemms, TaskSizes sizes,
                          Buffer& partial) {
  Tasks tasks = {};
  int64_t floats[kMaxMerged + 1] = {};
  for (const Product& p : gemms) {
    const int64_t tiles = TilesOf(p, sizes.tile);
    const int splits = SplitsOf(p, sizes);
    const int i = tasks.count++;
    tasks.all[i] = {p, tasks.blocks, splits, static_cast<int>(DepthOf(p, sizes)),
                    CountersOf(device) + i * kEnoughBlocks};
    tasks.blocks += tiles * splits;
    floats[i + 1] = floats[i] + (splits > 1 ? tiles * splits * sizes.tile * sizes.tile : 0);
  }
  if (floats[tasks.count] > 0) {
    partial = device.allocator().Allocate(floats[tasks.count] * sizeof(float));
    for (int i = 0; i < tasks.count; ++i) tasks.all[i].partial = partial.data<float>() + floats[i];
  }
  return tasks;
}

}  // namespace lodflow::cuda
