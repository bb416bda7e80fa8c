// Steps of a cell that is too wide for a cluster, in one launch. A group of blocks, up to the
// whole GPU, keeps the matrices in its registers, a tile in each block. For each stage, every block
// multiplies its split of the operands by its tile, and then the block group's warps share out the
// units. The two phases talk through L2, with a barrier after each.
#pragma once

#include "operators/recurrent/engine/cuda/grid_barrier.h"
#include "operators/recurrent/engine/cuda/step_kernel.h"
#include "platform/cuda/mma_tile.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 800

/// A warp's 16 columns of a tile, and their GEMM with operands in shared memory. On tensor cores,
/// the transposed weights are the left matrix, so that as few as 8 sequences fill the right one.
template <int kDepth, class Operand>
struct WarpWeights {
  using Mma = cuda::MmaTile<Operand>;
  static constexpr int kRows = Mma::kColumns;

  /// `read(row, column)` gives a weight.
  template <class Read>
  __device__ void Fill(int lane, const Read& read) {
    Repeat<kDepth / Mma::kDepth>([&](int j) {
      weights[j].Load(lane, [&](int column, int k) {
        return Operand::Quickly(read(j * Mma::kDepth + k, column));
      });
    });
  }

  /// Calls `write(row, column, sum)`, for kRows operands that are `pitch` bytes apart.
  template <class Write>
  __device__ void Multiply(int lane, unsigned operands, int pitch, const Write& write) const {
    // Four chains of sums hide the latency of the instruction.
    typename Mma::Sums sums[4] = {};
    Repeat<kDepth / Mma::kDepth>([&](int j) {
      float v[4];
      LoadShared<4>(operands + Mma::Right::Column(lane) * pitch +
                        (j * Mma::kDepth + Mma::FirstK(lane)) * kBytes<float>,
                    v);
      typename Mma::Right right;
      Repeat<4>([&](int k) { right.values[k] = Operand::Quickly(v[k]); });
      Mma::MultiplyAdd(weights[j], right, sums[j % 2 * 2], sums[j % 2 * 2 + 1]);
    });
    Repeat<4>([&](int i) {
      write(Mma::Sums::Column(lane, i), Mma::Sums::Row(lane, i),
            sums[0].values[i] + sums[1].values[i] + (sums[2].values[i] + sums[3].values[i]));
    });
  }

  typename Mma::Left weights[kDepth / Mma::kDepth];
};

/// A thread has four columns, and every eighth group of four rows. For two operands, eight lanes
/// then share eight sums. Lane q of them keeps sum i ^ q in place i, so that all can add them up
/// with the same instructions, and each ends with its own in place 0.
template <int kDepth>
struct WarpWeights<kDepth, float> {
  static constexpr int kRows = 4;

  template <class Read>
  __device__ void Fill(int lane, const Read& read) {
    Repeat<kDepth / 8>([&](int i) {
      Repeat<4>([&](int c) {
        weights[i][c] = read(i / 4 * 32 + lane / 4 * 4 + i % 4, lane % 4 * 4 + (c ^ lane / 4 % 4));
      });
    });
  }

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

/// What a thread holds of a stage, and of those after it.
template <class Cell, int kStage, class Operand, bool kExists = (kStage < Cell::kStages)>
struct Tiles {};

template <class Cell, int kStage, class Operand>
struct Tiles<Cell, kStage, Operand, true> {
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

  WarpWeights<kDepth, Operand> tile;
  Tiles<Cell, kStage + 1, Operand> later;
};

template <class Cell, class Operand>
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
  using Held = Tiles<Cell, kStage, Operand>;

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

template <class Cell, class T, class Operand>
__global__ void __launch_bounds__(kStepWarps* kWarp, 1)
    GridKernel(const __grid_constant__ GridLaunch launch) {
  static_assert(sizeof(T) == sizeof(float), "operands are staged as floats");
#if __CUDA_ARCH__ >= 800
  GridThread<Cell, Operand>(launch).Run();
#endif
}

}  // namespace lodflow::recurrent
