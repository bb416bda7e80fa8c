// What the kernels of FlashAttention-2 share. A block owns 64 queries or keys of one sequence and
// head, and each of its warps 16 of them. It goes through the other side in tiles of 64. Scores and
// sums stay in registers, as fragments of mma_tile.h, while the next tiles are on their way to
// shared memory.
#pragma once

#include "operators/low_precision/half_kernels.h"
#include "platform/cuda/mma_16bit.h"
#include "platform/cuda/shared_memory.h"

namespace lodflow::cuda::attention {

inline constexpr int kSide = 64;
inline constexpr int kWarpRows = 16;
inline constexpr int kThreads = kSide / kWarpRows * 32;
inline constexpr unsigned kWholeWarp = ~0U;
inline constexpr float kLog2E = 1.44269504F;

/// The tiles of sequence s are numbered from offsets[s] / kSide + s. That leaves at most one gap
/// for each, and needs no list.
inline int64_t TilesOf(const Sequences& sequences, int64_t rows) {
  return rows > 0 ? rows / kSide + sequences.count : 0;
}

__device__ inline int Lane() { return threadIdx.x % 32; }
/// The first of the warp's rows among the block's.
__device__ inline int WarpTop() { return threadIdx.x / 32 * kWarpRows; }
/// A thread has two of those rows.
__device__ inline int OwnRow(int r) { return WarpTop() + Lane() / 4 + 8 * r; }

/// The sum over the four threads that share a row.
__device__ inline float RowSum(float value) {
  value += __shfl_xor_sync(kWholeWarp, value, 1);
  return value + __shfl_xor_sync(kWholeWarp, value, 2);
}

__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// A block's work.
struct Task {
  __device__ Task(const HalfAttention& a, const Sequences& own, const Sequences& other)
      : head(blockIdx.x % a.heads) {
    const int64_t tile = blockIdx.x / a.heads;
    const auto first_tile = [&](int64_t s) { return own.offsets[s] / kSide + s; };
    int64_t s = 0;
    for (int64_t high = own.count; high - s > 1;) {  // Each lane tries one place.
      const int64_t step = (high - s + 31) / 32, tried = s + Lane() * step;
      s +=
          (__popc(__ballot_sync(kWholeWarp, tried < high && first_tile(tried) <= tile)) - 1) * step;
      high = min(high, s + step);
    }
    row = own.offsets[s] + (tile - first_tile(s)) * kSide;
    rows = min(int64_t{kSide}, own.offsets[s + 1] - row);
    begin = other.offsets[s];
    end = other.offsets[s + 1];
    aligned = row + end - own.offsets[s + 1];
    if (a.window > 0) {
      begin = max(begin, aligned - a.window + 1);
      end = min(end, aligned + rows - 1 + a.window);
    }
  }

  /// The rows of the other side's tile that starts at `first`.
  __device__ int CountFrom(int64_t first) const { return min(int64_t{kSide}, end - first); }

  int head;
  int64_t row;
  int rows;  ///< Not positive in a gap.
  /// The rows of the other side that it sees, and the one that lines up with `row`.
  int64_t begin, end, aligned;
};

/// A warp's 16 rows against a tile. A thread has columns 2 × (lane % 4) and the next of every 8.
struct Scores {
  /// Calls `visit(number, own row as 0 or 1, column, distance)`. The distance is how many rows the
  /// column comes after the one that the own row lines up with.
  template <class Visit>
  __device__ static void ForEach(const Task& task, int64_t first, const Visit& visit) {
    const int distance = static_cast<int>(first - task.aligned) - OwnRow(0);
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) {
      const int r = i / 2 % 2, column = i / 4 * 8 + Lane() % 4 * 2 + i % 2;
      visit(i, r, column, distance + column - 8 * r);
    }
  }

  __device__ float& operator[](int i) { return values[i / 4][i % 4]; }

  float values[kSide / 8][4] = {};
};

template <int kWidth>
using Tile = SharedTile<kSide, kWidth>;

/// Rounds a warp's fragments into its own rows of a tile.
template <class Half, int kFragments>
__device__ void PutRows(const float (&values)[kFragments][4], Tile<8 * kFragments>& tile) {
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) {
    const int d = i / 2, r = i % 2;
    Half::Pack(values[d][2 * r], values[d][2 * r + 1],
               reinterpret_cast<unsigned*>(&tile.values[OwnRow(r)][8 * d + Lane() % 4 * 2]));
  }
}

/// Starts to copy the task's head of `count` rows.
template <int kWidth>
__device__ void Fetch(const Task& task, const uint16_t* from, int64_t pitch, int64_t first,
                      int count, Tile<kWidth>& tile) {
  tile.template Fetch<kThreads>(from + first * pitch + task.head * kWidth, pitch, count);
}

__device__ inline void AwaitTiles() {
  CommitCopies();
  AwaitCopies<0>();
}

// Narrow heads mostly see short sentences, so their products stop after `count` rows of a tile.

/// A warp's 16 rows, as a left operand.
template <class Half, int kWidth>
struct OwnRows {
  __device__ explicit OwnRows(const Tile<kWidth>& tile) {
#pragma unroll
    for (int d = 0; d < kWidth / 16; ++d) parts[d] = tile.Left(WarpTop(), 16 * d);
  }

  /// rows · tileᵀ
  __device__ Scores Times(const Tile<kWidth>& tile, int count) const {
    Scores scores;
#pragma unroll
    for (int j = 0; j < kSide / 16; ++j) {
      if (kWidth == 32 && 16 * j >= count) break;
#pragma unroll
      for (int d = 0; d < kWidth / 16; ++d) {
        const uint4 b = tile.RightTransposed(16 * j, 16 * d);
        Half::MultiplyAdd(parts[d], {b.x, b.y}, scores.values[2 * j]);
        Half::MultiplyAdd(parts[d], {b.z, b.w}, scores.values[2 * j + 1]);
      }
    }
    return scores;
  }

  uint4 parts[kWidth / 16];
};

/// A warp's 16 rows of a result.
template <class Half, int kWidth>
struct Sums {
  /// += weights · tile
  __device__ void Add(const Scores& weights, const Tile<kWidth>& tile, int count) {
#pragma unroll
    for (int j = 0; j < kSide / 16; ++j) {
      if (kWidth == 32 && 16 * j >= count) break;
      const float *left = weights.values[2 * j], *right = weights.values[2 * j + 1];
      uint4 a;
      Half::Pack(left[0], left[1], &a.x);
      Half::Pack(left[2], left[3], &a.y);
      Half::Pack(right[0], right[1], &a.z);
      Half::Pack(right[2], right[3], &a.w);
#pragma unroll
      for (int d = 0; d < kWidth / 16; ++d) {
        const uint4 b = tile.Right(16 * j, 16 * d);
        Half::MultiplyAdd(a, {b.x, b.y}, values[2 * d]);
        Half::MultiplyAdd(a, {b.z, b.w}, values[2 * d + 1]);
      }
    }
  }

  __device__ void Scale(int r, float factor) {
#pragma unroll
    for (auto& four : values) {
      four[2 * r] *= factor;
      four[2 * r + 1] *= factor;
    }
  }

  /// Goes through the warp's own rows of `tile`, so that the stores are whole rows.
  __device__ void Store(const Task& task, Tile<kWidth>& tile, uint16_t* to, int64_t pitch) const {
    PutRows<Half>(values, tile);
    __syncwarp();
    to += task.row * pitch + task.head * kWidth;
    for (int i = Lane(); i < kWarpRows * tile.kRuns; i += 32) {
      const int row = WarpTop() + i / tile.kRuns, column = i % tile.kRuns * 8;
      if (row < task.rows) {
        *reinterpret_cast<uint4*>(to + row * pitch + column) =
            *reinterpret_cast<const uint4*>(&tile.values[row][column]);
      }
    }
  }

  float values[kWidth / 8][4] = {};
};

}  // namespace lodflow::cuda::attention
