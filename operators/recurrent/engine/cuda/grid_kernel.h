// Steps of a cell that is too wide for a cluster, in one launch. A group of blocks, up to the
// whole GPU, keeps the matrices in its registers, a tile in each block. For each stage, every block
// multiplies its split of the operands by its tile, and then the block group's warps share out the
// units. The two phases talk through L2, with a barrier after each.
#pragma once

#include "operators/recurrent/engine/cuda/grid_barrier.h"
#include "operators/recurrent/engine/cuda/step_kernel.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 800

/// A warp's 16 columns of a tile, and its GEMM with operands in shared memory.
template <int kDepth, bool kTf32>
struct TilePart;

/// A thread has four columns, and every eighth group of four rows. For two operands, eight lanes
/// then share eight sums. Lane q of them keeps sum i ^ q in place i, so that all can add them up
/// with the same instructions, and each ends with its own in place 0.
template <int kDepth>
struct TilePart<kDepth, false> {
  static constexpr int kRows = 4;

  template <class Read>
  __device__ void Fill(int lane, const Read& read) {
    Repeat<kDepth / 8>([&](int i) {
      Repeat<4>([&](int c) {
        weights[i][c] = read(i / 4 * 32 + lane / 4 * 4 + i % 4, lane % 4 * 4 + (c ^ lane / 4 % 4));
      });
    });
  }

  /// Calls `write(row, column, sum)`, for kRows operands that are `pitch` bytes apart.
  template <class Write>
  __device__ void Multiply(int lane, unsigned operands, int pitch, const Write& write) const {
    float sums[kRows * 4] = {};
    Repeat<kDepth / 32>([&](int j) {
      Repeat<kRows>([&](int r) {
        float v[4];
        const int row = r / 2 * 2 + (r % 2 ^ lane / 16);
        LoadShared<4>(operands + row * pitch + j * 128 + lane / 4 * 16, v);
        Repeat<16>([&](int i) { sums[r * 4 + i % 4] += v[i / 4] * weights[j * 4 + i / 4][i % 4]; });
      });
    });
    Repeat<3>([&](int round) {
      const int width = 4 >> round;
      Repeat<kRows * 4>([&](int i) {
        if (i % 8 < width) sums[i] += __shfl_xor_sync(~0U, sums[i + width], 4 * width);
      });
    });
    Repeat<kRows / 2>([&](int pair) {
      write(2 * pair + lane / 16, lane % 4 * 4 + lane / 4 % 4, sums[8 * pair]);
    });
  }

  float weights[kDepth / 8][4];
};

/// The tile is the left operand of mma.m16n8k8, whose k is permuted so that a lane's values of an
/// operand are neighbours.
template <int kDepth>
struct TilePart<kDepth, true> {
  static constexpr int kRows = 8;

  // The instruction ignores the low bits.
  __device__ static unsigned Rounded(float value) { return __float_as_uint(value) + 0x1000; }

  template <class Read>
  __device__ void Fill(int lane, const Read& read) {
    Repeat<kDepth / 8>([&](int j) {
      Repeat<4>([&](int i) {
        weights[j][i] =
            Rounded(read(j / 2 * 16 + lane % 4 * 4 + j % 2 * 2 + i / 2, lane / 4 + i % 2 * 8));
      });
    });
  }

  template <class Write>
  __device__ void Multiply(int lane, unsigned operands, int pitch, const Write& write) const {
    float sums[4][4] = {};
    Repeat<kDepth / 16>([&](int j) {
      float v[4];
      LoadShared<4>(operands + lane / 4 * pitch + j * 64 + lane % 4 * 16, v);
      Repeat<2>([&](int h) {
        const unsigned* a = weights[2 * j + h];
        float* c = sums[j % 2 * 2 + h];
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
            " {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(Rounded(v[2 * h])),
              "r"(Rounded(v[2 * h + 1])));
      });
    });
    Repeat<4>([&](int i) {
      write(lane % 4 * 2 + i % 2, lane / 4 + i / 2 * 8,
            sums[0][i] + sums[1][i] + (sums[2][i] + sums[3][i]));
    });
  }

  unsigned weights[kDepth / 8][4];
};

/// What a thread holds of a stage, and of those after it.
template <class Cell, int kStage, bool kTf32, bool kExists = (kStage < Cell::kStages)>
struct Tiles {};

template <class Cell, int kStage, bool kTf32>
struct Tiles<Cell, kStage, kTf32, true> {
  static constexpr bool kMultiplies = kShapeOf<Cell, kStage>.mix == CrossUnitOp::kProduct;
  // Without a GEMM the tile is never touched, and takes no registers.
  static constexpr int kDepth = kMultiplies ? TileDepth(kShapeOf<Cell, kStage>) : 64;

  /// Where this block's tile is in the matrix.
  struct Place {
    __device__ explicit Place(const StageData& data)
        : rows(kShapeOf<Cell, kStage>.operands * data.units),
          columns(kShapeOf<Cell, kStage>.sums * data.units),
          splits((rows + kDepth - 1) / kDepth),
          split(blockIdx.x % splits),
          first_column(blockIdx.x / splits * kTileColumns) {}
    int rows, columns, splits, split, first_column;
  };

  TilePart<kDepth, kTf32> tile;
  Tiles<Cell, kStage + 1, kTf32> later;
};

template <class Cell, bool kTf32>
class GridThread {
 public:
  __device__ explicit GridThread(const GridLaunch& launch)
      : launch_(launch),
        job_(launch.jobs[blockIdx.z]),
        barrier_(launch),
        memory_(SharedMemory()),
        running_((launch.sequences - blockIdx.y + gridDim.y - 1) / gridDim.y) {}

  __device__ __forceinline__ void Run() {
    Prepare<0>(stages_);
    for (long long step = launch_.first_step; running_ > 0 && step < launch_.end_step; --running_) {
      const long long end = min(job_.sequences[PlaceOf(running_ - 1)].length, launch_.end_step);
      for (; step < end; ++step) RunStage<0>(stages_, step);
    }
  }

 private:
  template <int kStage>
  using Held = Tiles<Cell, kStage, kTf32>;

  __device__ static int Lane() { return threadIdx.x % kWarp; }
  __device__ static int Warp() { return threadIdx.x / kWarp; }
  __device__ static long long PlaceOf(int row) { return row * gridDim.y + blockIdx.y; }

  // The warp tiles of all rows are dealt out to the group's warps in rounds.
  __device__ static int TaskOf(int round) {
    return (round * kStepWarps + Warp()) * gridDim.x + blockIdx.x;
  }

  // While the barrier takes its time, what the warp's first tasks will load can come to L2.
  template <int kStage>
  __device__ __forceinline__ void PrefetchLoads(long long step, int warp_tiles) const {
    constexpr int kLines = kWarpUnits / kWarp;
    const int task = TaskOf(Lane() / kLines);
    const int unit = task % warp_tiles * kWarpUnits + Lane() % kLines * kWarp;
    if (task >= running_ * warp_tiles || unit >= job_.stages[kStage].units) return;
    const long long row = RowOf(job_, job_.sequences[PlaceOf(task / warp_tiles)], step);
    Repeat<kShapeOf<Cell, kStage>.loads>([&](int k) {
      const Located at = Locate<Cell, kStage>(job_, Role::kLoad, k);
      if (at.columns.pitch != 0) Prefetch(AddressOf<float>(at.columns, row, at.first + unit));
    });
  }

  template <int kStage>
  __device__ __forceinline__ void Prepare(Held<kStage>& stage) {
    if constexpr (kStage < Cell::kStages) {
      if constexpr (Held<kStage>::kMultiplies) LoadTile<kStage>(stage);
      Prepare<kStage + 1>(stage.later);
    }
  }

  template <int kStage>
  __device__ __forceinline__ void LoadTile(Held<kStage>& stage) {
    const StageData& data = job_.stages[kStage];
    const typename Held<kStage>::Place at(data);
    const int row_step = data.transposed ? 1 : data.pitch;
    const int column_step = data.transposed ? data.pitch : 1;
    stage.tile.Fill(Lane(), [&](int row, int column) {
      row += at.split * Held<kStage>::kDepth;
      column += at.first_column + Warp() * 16;
      return LoadIf(
          (row < at.rows) & (column < at.columns),
          static_cast<const float*>(data.matrix) + (row * row_step + column * column_step));
    });
  }

  // The operands pass through a double buffer: kTileRows of them are fetched while those before are
  // multiplied.
  template <int kStage>
  __device__ __forceinline__ void Multiply(const Held<kStage>& stage,
                                           const typename Held<kStage>::Place& at) {
    constexpr int kDepth = Held<kStage>::kDepth;
    constexpr int kPitch = (kDepth + 16) * 4;
    constexpr int kRowThreads = kDepth / 4;
    const auto staged_row = [&](int first) { return memory_ + first % (2 * kTileRows) * kPitch; };
    const int k = at.split * kDepth + threadIdx.x % kRowThreads * 4;
    const int real = max(0, min(at.rows - k, 4));
    const float* operands = static_cast<const float*>(job_.operands[kStage]) + (real > 0 ? k : 0);
    const auto fetch = [&](int first) {
      const int count = min(kTileRows, running_ - first);
      const FetchedRows rows(threadIdx.x, kDepth);
      for (int r = rows.first; r < count; r += rows.stride) {
        FetchVec4(staged_row(first) + r * kPitch + threadIdx.x % kRowThreads * 16,
                  operands + PlaceOf(first + r) * job_.pitch, real);
      }
    };

    const int first_column = at.first_column + Warp() * 16;
    float* sums = static_cast<float*>(job_.sums) + at.split * at.columns + first_column;
    fetch(0);
    for (int first = 0; first < running_; first += kTileRows) {
      AwaitFetches();
      fetch(first + kTileRows);
#pragma unroll 1
      for (int r = first; r < min(running_, first + kTileRows); r += stage.tile.kRows) {
        stage.tile.Multiply(Lane(), staged_row(r), kPitch, [&](int row, int column, float sum) {
          StoreIf((r + row < running_) & (first_column + column < at.columns),
                  sums + PlaceOf(r + row) * job_.sums_pitch + column, sum);
        });
      }
    }
  }

  template <int kStage>
  __device__ __forceinline__ void RunStage(const Held<kStage>& stage, long long step) {
    const int warp_tiles = (job_.stages[kStage].units + kWarpUnits - 1) / kWarpUnits;
    int splits = 0;
    if constexpr (Held<kStage>::kMultiplies) {
      const typename Held<kStage>::Place at(job_.stages[kStage]);
      if (kStage > 0 || step > 0 || job_.first_operand.data != nullptr) {
        if (at.first_column < at.columns) Multiply<kStage>(stage, at);
        barrier_.Arrive();
        PrefetchLoads<kStage>(step, warp_tiles);
        barrier_.Wait();
        splits = at.splits;
      }
    }
    for (int i = TaskOf(0); i < running_ * warp_tiles; i += kStepWarps * gridDim.x) {
      RunUnits<Cell, kStage, float>(job_, step, PlaceOf(i / warp_tiles),
                                    i % warp_tiles * kWarpUnits, splits);
    }
    // A stage with no operands reads only what the same thread wrote. But it writes the operands of
    // the next, which a reduction may still be reading.
    if constexpr (kShapeOf<Cell, kStage + 1>.mix != CrossUnitOp::kNone ||
                  kShapeOf<Cell, kStage>.Reduces()) {
      barrier_.Arrive();
      barrier_.Wait();
    }
    if constexpr (kStage + 1 < Cell::kStages) RunStage<kStage + 1>(stage.later, step);
  }

  const GridLaunch& launch_;
  const SteppedJob& job_;
  GridBarrier barrier_;
  const unsigned memory_;
  int running_;
  Held<0> stages_;
};

#endif

template <class Cell, bool kTf32>
__global__ void __launch_bounds__(kStepWarps* kWarp, 1)
    GridKernel(const __grid_constant__ GridLaunch launch) {
#if __CUDA_ARCH__ >= 800
  GridThread<Cell, kTf32>(launch).Run();
#endif
}

}  // namespace lodflow::recurrent
