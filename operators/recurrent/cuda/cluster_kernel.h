// All steps of a cell in one launch, on Hopper. A cluster of blocks owns whole sequences, so it
// never waits for another. Each block has 32 of the units, and their columns of the matrices stay
// in its registers. A stage goes:
//
//   1. Wait until the operands of all running tracks have arrived in shared memory.
//   2. Each thread multiplies a slice of each operand by its four columns.
//   3. Warp w adds up the slices of track w, with a lane for each unit, and runs the cell.
//   4. It sends the next operand to every block, with stores that count down the receiver's
//   barrier.
//
// Global memory is touched only after 4, while the operands travel.
#pragma once

#include "operators/recurrent/cuda/step_kernel.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 900

/// Passes operands between the blocks of a cluster. Two buffers take turns: no block can send
/// operand n + 2 before it has all of n + 1, which every block sends only when it is done with n.
class Exchange {
 public:
  __device__ Exchange(unsigned long long* barriers, float* buffers, int buffer_floats, int blocks)
      : barriers_(Address(barriers)),
        buffers_(buffers),
        buffer_floats_(buffer_floats),
        blocks_(blocks) {
    if (threadIdx.x < 2) {
      asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barriers_ + threadIdx.x * 8)
                   : "memory");
    }
    asm volatile("barrier.cluster.arrive;" ::: "memory");
  }
  /// Returns when every block has been constructed.
  __device__ void Open() const { asm volatile("barrier.cluster.wait;" ::: "memory"); }
  __device__ void Close() const {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }

  /// Writes values at `offset` of the coming operands, in every block.
  template <int kCount, int kMostBlocks>
  __device__ void Send(const float* v, int offset) const {
    if (blocks_ == 1) return Repeat<kCount>([&](int k) { Buffer()[offset + k] = v[k]; });
    const unsigned local = Address(Buffer() + offset);
    Repeat<kMostBlocks>([&](int block) {
      if (block >= blocks_) return;
      const unsigned to = InBlock(local, block);
      const unsigned barrier = InBlock(Barrier(), block);
#define LODFLOW_SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
      if constexpr (kCount == 4) {
        asm volatile(LODFLOW_SEND ".v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to), "r"(barrier),
                     "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
                     : "memory");
      } else if constexpr (kCount == 2) {
        asm volatile(LODFLOW_SEND ".v2.f32 [%0], {%2, %3}, [%1];" ::"r"(to), "r"(barrier),
                     "f"(v[0]), "f"(v[1])
                     : "memory");
      } else {
        asm volatile(LODFLOW_SEND ".f32 [%0], %2, [%1];" ::"r"(to), "r"(barrier), "f"(v[0])
                     : "memory");
      }
#undef LODFLOW_SEND
    });
  }

  /// Waits until so many floats have been sent here, and returns the operands.
  __device__ const float* Receive(int floats) {
    if (blocks_ == 1) {
      __syncwarp();
    } else {
      if (threadIdx.x == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(Barrier()),
                     "r"(floats * 4)
                     : "memory");
      }
      asm volatile(
          "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
          "  @!done bra again; }" ::"r"(Barrier()),
          "r"(turn_ >> 1 & 1)
          : "memory");
    }
    const float* operands = Buffer();
    ++turn_;
    return operands;
  }

 private:
  __device__ static unsigned Address(const void* shared) {
    return __cvta_generic_to_shared(shared);
  }
  __device__ static unsigned InBlock(unsigned address, int block) {
    unsigned remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(block));
    return remote;
  }
  __device__ float* Buffer() const { return buffers_ + (turn_ & 1) * buffer_floats_; }
  __device__ unsigned Barrier() const { return barriers_ + (turn_ & 1) * 8; }

  unsigned barriers_;
  float* buffers_;
  int buffer_floats_;
  int blocks_;
  unsigned turn_ = 0;
};

/// What a thread holds of a stage, and of those after it.
///
/// A block's matrix has a row for each value of the operand and a column for each of its sums, both
/// ordered by unit first. A thread has four columns, and the rows of one slice.
template <class Cell, int kStage, bool kExists = (kStage < Cell::kStages)>
struct Resident {};

template <class Cell, int kStage>
struct Resident<Cell, kStage, true> {
  static constexpr int kOperands = kShapeOf<Cell, kStage>.operands;
  static constexpr int kSums = kShapeOf<Cell, kStage>.sums;
  static constexpr int kSliceThreads = kWarp * kSums / 4;
  static constexpr int kDepth = kSliceThreads * kOperands;
  /// Slices are spaced so that they start in different banks.
  static constexpr int kSlicePitch = kDepth + 4;

  __device__ static int OffsetOf(int unit) {
    return unit / kSliceThreads * kSlicePitch + unit % kSliceThreads * kOperands;
  }

  __device__ void LoadMatrix(const StageData& data, int first_unit) {
    const int row_step = data.transposed ? 1 : data.pitch;
    const int column_step = data.transposed ? data.pitch : 1;
    const int first_row = threadIdx.x / kSliceThreads * kSliceThreads;
    Repeat<4>([&](int j) {
      const int column = threadIdx.x % kSliceThreads * 4 + j;
      const int unit = first_unit + column / kSums;
      const float* from = static_cast<const float*>(data.matrix) + first_row * row_step +
                          (column % kSums * data.units + unit) * column_step;
      const int rows = unit < data.units ? data.units - first_row : 0;
      Repeat<kDepth>([&](int k) {
        const int row = k % kOperands * data.units + k / kOperands;
        weights[k][j] = k / kOperands < rows ? __ldg(from + row * row_step) : 0;
      });
    });
  }

  __device__ float4 Multiply(const float* operand) const {
    const auto* slice =
        reinterpret_cast<const float4*>(operand + threadIdx.x / kSliceThreads * kSlicePitch);
    float sums[4] = {};
    Repeat<kDepth / 4>([&](int quad) {
      const float4 v = slice[quad];
      const float values[4] = {v.x, v.y, v.z, v.w};
      Repeat<4>([&](int k) {
        Repeat<4>([&](int j) { sums[j] += values[k] * weights[quad * 4 + k][j]; });
      });
    });
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  float weights[kDepth][4];
  float constants[kMostValues];
  float loads[kMostValues];
  Resident<Cell, kStage + 1> later;
};

/// One thread's part in running a cluster's tracks.
template <class Cell, int kMostBlocks>
class ClusterThread {
 public:
  __device__ ClusterThread(const ClusterLaunch& launch, unsigned long long* barriers,
                           float4* memory)
      : launch_(launch),
        job_(launch.jobs[blockIdx.y]),
        partial_(memory),
        exchange_(barriers, reinterpret_cast<float*>(memory + launch.tracks * blockDim.x),
                  launch.tracks * launch.operand_floats, launch.blocks),
        unit_(blockIdx.x % launch.blocks * kWarp + Lane()),
        real_(unit_ < job_.stages[0].units) {}

  __device__ __forceinline__ void Run() {
    const int first_track = blockIdx.x / launch_.blocks * launch_.tracks;
    const int steps_of_lane = Lane() < launch_.tracks ? LegAt(first_track + Lane()).steps : 0;
    const int my_steps = __shfl_sync(~0U, steps_of_lane, Track());
    if (my_steps > 0) Enter(first_track + Track());
    Prepare<0>(stages_, my_steps > 0);
    exchange_.Open();
    if (my_steps > 0) Begin();
    for (int step = 0;; ++step) {
      const int running = __popc(__ballot_sync(~0U, steps_of_lane > step));
      if (running == 0) break;
      RunStage<0>(stages_, running);
    }
    exchange_.Close();
  }

 private:
  // Far enough ahead for rows to reach L2 from the GPU's memory.
  static constexpr int kPrefetchRows = 4;

  __device__ static int Lane() { return threadIdx.x % kWarp; }
  __device__ static int Track() { return threadIdx.x / kWarp; }
  __device__ int Direction() const { return job_.reverse ? -1 : 1; }
  __device__ Leg LegAt(int i) const { return launch_.legs ? launch_.legs[i] : launch_.few_legs[i]; }

  __device__ void Enter(int leg) {
    leg_ = LegAt(leg);
    if (job_.reverse) leg_.row += leg_.length - 1;
  }

  template <int kStage>
  __device__ __forceinline__ void Prepare(Resident<Cell, kStage>& stage, bool runs) {
    if constexpr (kStage < Cell::kStages) {
      const StageData& data = job_.stages[kStage];
      stage.LoadMatrix(data, unit_ - Lane());
      Repeat<kShapeOf<Cell, kStage>.constants>([&](int k) {
        stage.constants[k] = real_ ? Constant<float>(data.constants[k], unit_) : 0;
      });
      if (runs) LoadRow<kStage>(stage, leg_.row);
      Prepare<kStage + 1>(stage.later, runs);
    }
  }

  template <int kStage>
  __device__ __forceinline__ void LoadRow(Resident<Cell, kStage>& stage, int row) {
    if (!real_) return;
    const int ahead = leg_.length > kPrefetchRows + 1 ? kPrefetchRows * Direction() : 0;
    Repeat<kShapeOf<Cell, kStage>.loads>([&](int k) {
      const Columns& columns = job_.stages[kStage].loads[k];
      stage.loads[k] = 0;
      if (columns.data == nullptr) return;
      const float* at = static_cast<const float*>(columns.data) +
                        (static_cast<long long>(row) * columns.pitch + unit_);
      stage.loads[k] = __ldg(at);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(at + ahead * columns.pitch));
    });
  }

  template <int kStage>
  __device__ __forceinline__ void LoadAll(Resident<Cell, kStage>& stage) {
    if constexpr (kStage < Cell::kStages) {
      LoadRow<kStage>(stage, leg_.row);
      LoadAll<kStage + 1>(stage.later);
    }
  }

  template <int kStage>
  __device__ __forceinline__ void Send(float* operand) const {
    using Receiver = Resident<Cell, kStage % Cell::kStages>;
    Repeat<Receiver::kOperands>([&](int k) { operand[k] = real_ ? operand[k] : 0; });
    exchange_.Send<Receiver::kOperands, kMostBlocks>(
        operand, Track() * launch_.operand_floats + Receiver::OffsetOf(unit_));
  }

  // Starts a sequence.
  __device__ __forceinline__ void Begin() {
    float operand[kMostValues];
    Repeat<kShapeOf<Cell, 0>.operands>([&](int k) {
      const int column = k * job_.stages[0].units + unit_;
      operand[k] = real_ ? Load<float>(job_.first_operand, leg_.index, column) : 0;
    });
    Repeat<Cell::kStates>([&](int k) {
      state_[k] = real_ ? Load<float>(job_.first_state[k], leg_.index, unit_) : 0;
    });
    Send<0>(operand);
  }

  // Ends one, and starts the next of the track.
  __device__ __forceinline__ void End(const float* operand) {
    if (real_) {
      Repeat<kShapeOf<Cell, 0>.operands>([&](int k) {
        Store(job_.last_operand, leg_.index, k * job_.stages[0].units + unit_, operand[k]);
      });
      Repeat<Cell::kStates>(
          [&](int k) { Store(job_.last_state[k], leg_.index, unit_, state_[k]); });
    }
    if (leg_.next < 0) return;
    Enter(leg_.next);
    LoadAll<0>(stages_);
    Begin();
  }

  // Adds up this lane's sums over the slices.
  template <int kSums>
  __device__ __forceinline__ void Gather(float* sums) const {
    struct alignas(kSums * 4) Values {
      float of[kSums];
    };
    constexpr int kSlicesOfWarp = 4 / kSums;
    const auto* slices = reinterpret_cast<const Values*>(partial_ + Track() * blockDim.x) + Lane();
    Values parts[kSlicesOfWarp] = {};
    Repeat<kMostBlocks>([&](int warp) {
      if (warp >= launch_.blocks) return;
      Repeat<kSlicesOfWarp>([&](int s) {
        const Values part = slices[(warp * kSlicesOfWarp + s) * kWarp];
        Repeat<kSums>([&](int k) { parts[s].of[k] += part.of[k]; });
      });
    });
    Repeat<kSums>([&](int k) {
      sums[k] = parts[0].of[k];
      Repeat<kSlicesOfWarp - 1>([&](int s) { sums[k] += parts[s + 1].of[k]; });
    });
  }

  template <int kStage>
  __device__ __forceinline__ void RunStage(Resident<Cell, kStage>& stage, int running) {
    constexpr Stage kShape = kShapeOf<Cell, kStage>;
    constexpr bool kLast = kStage + 1 == Cell::kStages;
    const float* operands = exchange_.Receive(running * blockDim.x * kShape.operands);
#pragma unroll 1
    for (int track = 0; track < running; ++track) {
      partial_[track * blockDim.x + threadIdx.x] =
          stage.Multiply(operands + track * launch_.operand_floats);
    }
    __syncthreads();

    if (Track() < running) {
      float sums[kMostValues], stores[kMostValues], next[kMostValues];
      Gather<kShape.sums>(sums);
      CellOf<Cell>(job_).template Run<kStage>(
          Unit<float>{sums, stage.loads, stage.constants, state_, stores, next});
      const bool goes_on = leg_.length > 1;
      if (!kLast || goes_on) Send<kStage + 1>(next);
      if (goes_on) LoadRow<kStage>(stage, leg_.row + Direction());
      Repeat<kShape.stores>([&](int k) {
        if (real_) Store(job_.stages[kStage].stores[k], leg_.row, unit_, stores[k]);
      });
      if constexpr (kLast) {
        leg_.row += Direction();
        if (--leg_.length == 0) End(next);
      }
    }
    if constexpr (!kLast) RunStage<kStage + 1>(stage.later, running);
  }

  const ClusterLaunch& launch_;
  const Recurrence& job_;
  float4* partial_;
  Exchange exchange_;
  const int unit_;
  const bool real_;  // Else the unit only pads the last block.
  Leg leg_;          // Its row and length move on with each step.
  float state_[kMostStates];
  Resident<Cell, 0> stages_;
};

#endif

template <class Cell, int kMostBlocks>
__global__ void __launch_bounds__(kMostBlocks* kWarp, 1)
    ClusterKernel(const __grid_constant__ ClusterLaunch launch) {
#if __CUDA_ARCH__ >= 900
  __shared__ unsigned long long barriers[2];
  extern __shared__ float4 cluster_memory[];
  ClusterThread<Cell, kMostBlocks>(launch, barriers, cluster_memory).Run();
#endif
}

}  // namespace lodflow::recurrent
