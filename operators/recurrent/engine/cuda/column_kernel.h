// A persistent kernel for the last steps of a wide cell, or all of them, while only a few sequences
// run. The time then goes into barriers, and this kernel needs one in a stage where grid_kernel.h
// needs two: a block has some units to itself, with their whole columns of the matrices in its
// shared memory. The price is that every block reads every operand.
//
// A thread runs one unit of one sequence. The operands pass through the job's `sums`, which is a
// double buffer with two rows for each sequence, so that none is written while another block reads
// it.
#pragma once

#include "operators/recurrent/engine/cuda/grid_barrier.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 800

template <class Cell>
class ColumnThread {
 public:
  __device__ explicit ColumnThread(const GridLaunch& launch)
      : launch_(launch),
        job_(launch.jobs[blockIdx.z]),
        barrier_(launch),
        units_(job_.stages[0].units),
        own_units_(launch.unit_groups * kUnitGroup),
        place_(threadIdx.x / own_units_),
        unit_(blockIdx.x * own_units_ + threadIdx.x % own_units_),
        running_(launch.sequences),
        sequence_(job_.sequences[min(place_, running_ - 1)]),
        partial_(SharedMemory()),
        staged_(partial_ + kStepWarps * kWarp * 4) {}

  __device__ __forceinline__ void Run() {
    const bool real = Runs();
    float* state = static_cast<float*>(job_.state) + place_ * job_.pitch + unit_;
    float* operand = static_cast<float*>(job_.operands[0]) + place_ * job_.pitch + unit_;
    constexpr int kOperands = kShapeOf<Cell, 0>.operands;
    Repeat<Cell::kStates>([&](int k) { state_[k] = LoadIf(real, state + k * job_.state_units); });
    Repeat<kOperands>([&](int k) { next_[k] = LoadIf(real, operand + k * units_); });
    Send<0>();

    const unsigned matrices = staged_ + kColumnRows * job_.sums_pitch * 4;
    FetchMatrices<0>(matrices);
    for (long long step = launch_.first_step; running_ > 0; --running_) {
      const long long end = job_.sequences[running_ - 1].length;
      for (; step < end; ++step) RunStage<0>(matrices, step);
    }

    Repeat<Cell::kStates>([&](int k) { StoreIf(real, state + k * job_.state_units, state_[k]); });
    Repeat<kOperands>([&](int k) { StoreIf(real, operand + k * units_, next_[k]); });
  }

 private:
  __device__ static int Lane() { return threadIdx.x % kWarp; }
  __device__ static int Warp() { return threadIdx.x / kWarp; }
  __device__ bool Runs() const { return (place_ < running_) & (unit_ < units_); }

  /// A block's columns of a stage's matrix. Each lies in one piece, and starts in another bank than
  /// the last. A warp multiplies one unit group of them, over one split of k (split-K).
  template <int kStage>
  struct Matrix {
    __device__ explicit Matrix(const ColumnThread& thread)
        : rows(kShapeOf<Cell, kStage>.operands * thread.units_),
          depth(ColumnDepth(rows)),
          pitch(4 * depth + 16),
          unit_groups(kShapeOf<Cell, kStage>.sums * thread.launch_.unit_groups),
          splits(kStepWarps / unit_groups),
          bytes(unit_groups * kUnitGroup * pitch) {}
    int rows, depth, pitch, unit_groups, splits, bytes;
  };

  template <int kStage>
  __device__ __forceinline__ void FetchMatrices(unsigned to) const {
    const Matrix<kStage> matrix(*this);
    const StageData& data = job_.stages[kStage];
    const int row_step = data.transposed ? 1 : data.pitch;
    const int column_step = data.transposed ? data.pitch : 1;
    const auto* top = static_cast<const float*>(data.matrix);
    for (int unit_group = 0; unit_group < matrix.unit_groups; ++unit_group) {
      const int column = unit_group * kUnitGroup + (data.transposed ? Warp() : Lane() % kUnitGroup);
      const int unit = blockIdx.x * own_units_ + column % own_units_;
      const float* from = top + (column / own_units_ * units_ + unit) * column_step;
      for (int row = data.transposed ? Lane() : threadIdx.x / kUnitGroup; row < matrix.depth;
           row += kWarp) {
        const bool real = (unit < units_) & (row < matrix.rows);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                         to + column * matrix.pitch + 4 * row),
                     "l"(real ? from + row * row_step : top), "r"(real ? 4 : 0)
                     : "memory");
      }
    }
    if constexpr (kStage + 1 < Cell::kStages) FetchMatrices<kStage + 1>(to + matrix.bytes);
  }

  __device__ float* Passed(int place) const {
    return static_cast<float*>(job_.sums) + (2 * place + turn_) * job_.sums_pitch;
  }

  template <int kStage>
  __device__ __forceinline__ void Send() {
    turn_ ^= 1;
    Repeat<kShapeOf<Cell, kStage>.operands>(
        [&](int k) { StoreIf(Runs(), Passed(place_) + k * units_ + unit_, next_[k]); });
    barrier_.Arrive();
  }

  // Leaves this warp's sums for kColumnRows operands in `partial_`.
  template <int kStage>
  __device__ __forceinline__ void Multiply(const Matrix<kStage>& matrix, unsigned columns) const {
    static_assert(kColumnRows * kUnitGroup == kWarp);
    const int split = Warp() / matrix.unit_groups;
    if (split >= matrix.splits) return;
    columns += Warp() % matrix.unit_groups * kUnitGroup * matrix.pitch;
    float sums[kWarp] = {};
#pragma unroll 2
    for (int k = 4 * (split * kWarp + Lane()); k < matrix.depth; k += 4 * kWarp * matrix.splits) {
      float values[kColumnRows][4];
      Repeat<kColumnRows>(
          [&](int r) { LoadShared<4>(staged_ + 4 * (r * matrix.depth + k), values[r]); });
      Repeat<kUnitGroup>([&](int c) {
        float weights[4];
        LoadShared<4>(columns + c * matrix.pitch + 4 * k, weights);
        Repeat<4 * kColumnRows>([&](int i) {
          sums[i % kColumnRows * kUnitGroup + c] +=
              values[i % kColumnRows][i / kColumnRows] * weights[i / kColumnRows];
        });
      });
    }
    // A reduce-scatter: the lanes add up their sums, and each ends with one of them.
    Repeat<5>([&](int round) {
      const int width = 16 >> round;
      const bool upper = (Lane() & width) != 0;
      Repeat<16>([&](int i) {
        if (i >= width) return;
        const float given = __shfl_xor_sync(~0U, upper ? sums[i] : sums[i + width], width);
        sums[i] = (upper ? sums[i + width] : sums[i]) + given;
      });
    });
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(partial_ + threadIdx.x * 4), "f"(sums[0])
                 : "memory");
  }

  template <int kStage>
  __device__ __forceinline__ void FindSums(const Matrix<kStage>& matrix, unsigned columns,
                                           float* sums) const {
    for (int first = 0; first < running_; first += kColumnRows) {
      for (int r = 0; r < min(kColumnRows, running_ - first); ++r) {
        for (int k = 4 * threadIdx.x; k < matrix.depth; k += 4 * kStepWarps * kWarp) {
          FetchVec4(staged_ + 4 * (r * matrix.depth + k), Passed(first + r) + k,
                    max(0, min(matrix.rows - k, 4)));
        }
      }
      AwaitFetches();
      Multiply(matrix, columns);
      __syncthreads();
      if (place_ / kColumnRows != first / kColumnRows) continue;
      const int own = threadIdx.x % own_units_;
      for (int split = 0; split < matrix.splits; ++split) {
        Repeat<kShapeOf<Cell, kStage>.sums>([&](int k) {
          const int warp = split * matrix.unit_groups + k * launch_.unit_groups + own / kUnitGroup;
          float sum;
          LoadShared<1>(
              partial_ + 4 * (warp * kWarp + place_ % kColumnRows * kUnitGroup + own % kUnitGroup),
              &sum);
          sums[k] += sum;
        });
      }
    }
  }

  template <int kStage>
  __device__ __forceinline__ void RunStage(unsigned columns, long long step) {
    constexpr Stage kShape = kShapeOf<Cell, kStage>;
    const long long row = sequence_.RowAt(job_, step);
    const auto load = [&](Role role, int k, long long from) {
      const Located at = Locate<Cell, kStage>(job_, role, k);
      return Load<float>(at.columns, from, at.first + unit_, Runs());
    };
    float sums[kShape.sums] = {};
    float loads[AtLeastOne(kShape.loads)], constants[AtLeastOne(kShape.constants)],
        stores[AtLeastOne(kShape.stores)];
    Repeat<kShape.loads>([&](int k) { loads[k] = load(Role::kLoad, k, row); });
    Repeat<kShape.constants>([&](int k) { constants[k] = load(Role::kConstant, k, 0); });

    const Matrix<kStage> matrix(*this);
    barrier_.Wait();
    FindSums(matrix, columns, sums);
    if (Runs()) {
      RunCell<kStage>(CellOf<Cell>(job_),
                      Unit<float>{sums, loads, constants, state_, stores, next_});
    }
    Send<kStage + 1>();
    Repeat<kShape.stores>([&](int k) {
      const Located at = Locate<Cell, kStage>(job_, Role::kStore, k);
      Store(at.columns, row, at.first + unit_, Runs(), stores[k]);
    });
    if constexpr (kStage + 1 < Cell::kStages) RunStage<kStage + 1>(columns + matrix.bytes, step);
  }

  const GridLaunch& launch_;
  const SteppedJob& job_;
  GridBarrier barrier_;
  const int units_;
  const int own_units_;
  const int place_;
  const int unit_;
  int running_;
  const Sequence sequence_;
  const unsigned partial_;
  const unsigned staged_;
  int turn_ = 0;
  float state_[AtLeastOne(Cell::kStates)];
  float next_[4];
};

#endif

template <class Cell, class T>
__global__ void __launch_bounds__(kStepWarps* kWarp, 1)
    ColumnKernel(const __grid_constant__ GridLaunch launch) {
  static_assert(sizeof(T) == sizeof(float), "operands and weights are staged as floats");
#if __CUDA_ARCH__ >= 800
  ColumnThread<Cell>(launch).Run();
#endif
}

}  // namespace lodflow::recurrent
