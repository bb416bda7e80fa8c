// A persistent RNN kernel with a split-K GEMM and grid barriers, for a cell that is too wide for a
// cluster, or a GPU that has no clusters. A block group, which may be the whole GPU, keeps the
// matrices in its registers for many steps, a tile in each block. Its blocks talk through L2.
//
// The drawings are for an LSTM of 512 units, whose step computes h[512] · W[512, 4 gates × 512] for
// each sequence. A tile has 256 rows and 128 columns, which is 128 registers in each of 256
// threads. So a group has 32 blocks, and a GPU with 132 multiprocessors has four groups, which
// divide the sequences.
//
//                columns 0-127   128-255           1920-2047
//              +---------------+-----------+     +-----------+
//   rows 0-255 |    block 0    |  block 2  | ... | block 30  |  -> split 0 of the sums
//              +---------------+-----------+     +-----------+
//      256-511 |    block 1    |  block 3  | ... | block 31  |  -> split 1 of the sums
//              +---------------+-----------+     +-----------+
//               warp w has columns 16w to 16w + 15 of a tile (WarpWeights)
//
// A sequence's row of the job's `sums` has the 2048 sums of split 0, and then those of split 1.
// Their reader adds them in a fixed order, so there are no atomics and the bits never vary. A step
// goes:
//
//   GEMM        Each block copies its 256 values of h from the workspace to shared memory, for 32
//               sequences at a time. It multiplies them by its tile, and writes the sums.
//   barrier 1   The sums are complete before any warp reads them. And every block has read the
//               old h before any warp overwrites it.
//   pointwise   The group's warps take the warp tiles, of 128 units of one sequence, in turn. A
//               warp adds up the splits, runs the cell, and writes the new h (RunUnits).
//   barrier 2   The new h is complete before any block copies it. And every warp has read its sums
//               before the next GEMM overwrites them.
//
// A unit's four gates are 512 columns apart, in four different tiles, which is why the cell cannot
// run straight after the GEMM. column_kernel.h gives a block all gates of its units, and saves a
// barrier. With 16-bit operands, a tile is twice as wide (grid_tile_16bit.h).
#pragma once

#include "operators/recurrent/engine/cuda/grid_barrier.h"
#include "operators/recurrent/engine/cuda/grid_tile_16bit.h"
#include "operators/recurrent/engine/cuda/step_kernel.h"
#include "platform/cuda/mma_tile.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 800

/// A warp's 16 columns of a tile, and their GEMM with operands in shared memory. On tensor cores,
/// the transposed weights are the left matrix, so that as few as 8 sequences fill the right one.
/// For every 16 rows k of the tile, lane 4g + c has these fragments (mma_tile.h):
///
///   lane   weights: rows, columns   operands: sequence, k   sums: sequences, columns
///    0      0-3     0, 8             0    0-3                0, 1    0, 8
///    1      4-7     0, 8             0    4-7                2, 3    0, 8
///    2      8-11    0, 8             0    8-11               4, 5    0, 8
///    3     12-15    0, 8             0   12-15               6, 7    0, 8
///    4      0-3     1, 9             1    0-3                0, 1    1, 9
///   ...
///   31     12-15    7, 15            7   12-15               6, 7    7, 15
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

/// In float32, lane 4g + c has columns 4c to 4c + 3, and rows 4g to 4g + 3 of every 32. So the
/// eight lanes with one c have terms of the same sums. A pair of sequences gives them eight of
/// those, numbered 4 × sequence + column, which they add up by a butterfly reduce-scatter:
///
///   g   lane (c = 0)   rows             the sum in each place
///   0    0              0-3,  32-35...   0 1 2 3 4 5 6 7
///   1    4              4-7,  36-39...   1 0 3 2 5 4 7 6
///   2    8              8-11, 40-43...   2 3 0 1 6 7 4 5
///   3   12             12-15, 44-47...   3 2 1 0 7 6 5 4
///   4   16             16-19, 48-51...   4 5 6 7 0 1 2 3
///   ...
///   7   28             28-31, 60-63...   7 6 5 4 3 2 1 0
///
/// Places 0-3 add places 4-7 of lane g ^ 4, then 0-1 add 2-3 of g ^ 2, and 0 adds 1 of g ^ 1. That
/// takes 7 shuffles, and leaves sum g in place 0. Registers cannot be indexed by a lane's number,
/// so in the natural order each shuffle would need selects. Keeping sum i ^ g in place i avoids
/// them, and costs nothing: Fill permutes the columns, and the upper lanes read the sequences
/// swapped.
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

/// The 16-bit parts of an operand type, or 0 if it has 32 bits.
template <class Operand>
inline constexpr int kPartsOf = 0;
template <class Operand>
requires(Operand::kParts > 0) inline constexpr int kPartsOf<Operand> = Operand::kParts;

template <int kDepth, class Operand>
requires(kPartsOf<Operand> > 0) struct WarpWeights<kDepth, Operand> : Tile16Bit<kDepth, Operand> {
};

/// What a thread holds of a stage, and of those after it.
template <class Cell, int kStage, class Operand, bool kExists = (kStage < Cell::kStages)>
struct Tiles {};

template <class Cell, int kStage, class Operand>
struct Tiles<Cell, kStage, Operand, true> {
  static constexpr bool kMultiplies = kShapeOf<Cell, kStage>.op == CrossUnitOp::kGemm;
  // Without a GEMM the tile is never touched, and takes no registers.
  static constexpr int kDepth = kMultiplies ? TileDepth(kShapeOf<Cell, kStage>) : 64;

  /// Where this block's tile is in the matrix.
  struct Place {
    __device__ explicit Place(const StageData& data)
        : rows(kShapeOf<Cell, kStage>.operands * data.units),
          columns(kShapeOf<Cell, kStage>.sums * data.units),
          splits((rows + kDepth - 1) / kDepth),
          split(blockIdx.x % splits),
          first_column(blockIdx.x / splits * TileColumns(kPartsOf<Operand>)) {}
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
    Prepare<0>(stages_, memory_ + StagingBytes(kParts));
    for (long long step = launch_.first_step; running_ > 0 && step < launch_.end_step; --running_) {
      const long long end = min(job_.sequences[PlaceOf(running_ - 1)].length, launch_.end_step);
      for (; step < end; ++step) RunStage<0>(stages_, step);
    }
  }

 private:
  template <int kStage>
  using Held = Tiles<Cell, kStage, Operand>;

  static constexpr int kParts = kPartsOf<Operand>;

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
    const long long row = job_.sequences[PlaceOf(task / warp_tiles)].RowAt(job_, step);
    Repeat<kShapeOf<Cell, kStage>.loads>([&](int k) {
      const Located at = Locate<Cell, kStage>(job_, Role::kLoad, k);
      if (at.columns.pitch != 0) Prefetch(AddressOfValue<float>(at, row, unit));
    });
  }

  template <int kStage>
  __device__ __forceinline__ void Prepare(Held<kStage>& stage, unsigned spilled) {
    if constexpr (kStage < Cell::kStages) {
      if constexpr (Held<kStage>::kMultiplies) {
        LoadTile<kStage>(stage, spilled);
        spilled += SpilledBytes(kParts, Held<kStage>::kDepth);
      }
      Prepare<kStage + 1>(stage.later, spilled);
    }
  }

  template <int kStage>
  __device__ __forceinline__ void LoadTile(Held<kStage>& stage, unsigned spilled) {
    const StageData& data = job_.stages[kStage];
    const typename Held<kStage>::Place at(data);
    const int row_step = data.transposed ? 1 : data.pitch;
    const int column_step = data.transposed ? data.pitch : 1;
    const auto read = [&](int row, int column) {
      row += at.split * Held<kStage>::kDepth;
      column += at.first_column;
      return LoadIf(
          (row < at.rows) & (column < at.columns),
          static_cast<const float*>(data.matrix) + (row * row_step + column * column_step));
    };
    if constexpr (kParts > 0) {
      stage.tile.Fill(spilled, read);
    } else {
      stage.tile.Fill(Lane(), [&](int row, int column) { return read(row, Warp() * 16 + column); });
    }
  }

  template <int kStage>
  requires(kParts > 0) __device__ __forceinline__
      void Multiply(const Held<kStage>& stage, const typename Held<kStage>::Place& at) {
    const int first_k = at.split * Held<kStage>::kDepth;
    constexpr Stage kShape = kShapeOf<Cell, kStage>;
    constexpr bool kWholeDepth = kShape.operands * Cell::kUnits % Held<kStage>::kDepth == 0;
    constexpr bool kWholeWidth = kShape.sums * Cell::kUnits % TileColumns(kParts) == 0;
    // Few enough sequences run here for these to count in 32 bits.
    const int pitch = gridDim.y * job_.pitch, sums_pitch = gridDim.y * job_.sums_pitch;
    const float* operands =
        static_cast<const float*>(job_.operands[kStage]) + PlaceOf(0) * job_.pitch + first_k;
    float* sums = static_cast<float*>(job_.sums) + PlaceOf(0) * job_.sums_pitch +
                  at.split * at.columns + at.first_column;
    const int columns = at.columns - at.first_column;
    stage.tile.Multiply(
        memory_, operands, pitch, running_, kWholeDepth ? Held<kStage>::kDepth : at.rows - first_k,
        [&](int row, int column, const float* v) {
          float* to = sums + row * sums_pitch + column;
          if constexpr (Cell::kUnits % 4 == 0) {
            StoreVec4If((row < running_) & (kWholeWidth || column < columns), to, v);
          } else {
            Repeat<4>(
                [&](int i) { StoreIf((row < running_) & (column + i < columns), to + i, v[i]); });
          }
        });
  }

  // The operands pass through a double buffer: kTileRows of them are fetched while those before are
  // multiplied.
  template <int kStage>
  requires(kParts == 0) __device__ __forceinline__
      void Multiply(const Held<kStage>& stage, const typename Held<kStage>::Place& at) {
    constexpr int kDepth = Held<kStage>::kDepth;
    // The padding starts neighbouring rows 16 banks apart, as the loads of a fragment need.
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
      // Without a first operand, the sums of the first step are zeros.
      if (kStage > 0 || step > 0 || job_.first_operand.data != nullptr) {
        if (at.first_column < at.columns) Multiply<kStage>(stage, at);
        barrier_.Arrive();  // Barrier 1.
        PrefetchLoads<kStage>(step, warp_tiles);
        barrier_.Wait();
        splits = at.splits;
      }
    }
    for (int i = TaskOf(0); i < running_ * warp_tiles; i += kStepWarps * gridDim.x) {
      RunUnits<Cell, kStage, float>(job_, step, PlaceOf(i / warp_tiles),
                                    i % warp_tiles * kWarpUnits, splits);
    }
    // Barrier 2. A next stage with no operands reads only what the same thread wrote, and needs
    // none, unless this stage reduces: other warps may then still be reading operands that it
    // overwrites.
    if constexpr (kShapeOf<Cell, kStage + 1>.op != CrossUnitOp::kNone ||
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
