// A persistent RNN kernel on Hopper's thread block clusters. One launch runs all steps of a cell,
// and the weights stay in registers throughout, so a step reads none from memory. A cluster owns
// whole sequences and never waits for another. Its blocks divide the units, 32 each, and pass
// operands to each other through distributed shared memory (exchange.h).
//
// The drawings are for a float32 LSTM of 64 units. A step computes h[64] · W[64, 4 gates × 64]. Its
// cluster has 2 blocks of 2 warps, and runs the kernel with kMaxBlocks = 4.
//
// Weights. A block has the columns of its own units, so that the four gates of a unit end up in one
// thread, which can then run the cell. Its warps divide the rows into *slices* (split-K):
//
//                        block 0: units 0-31               block 1: units 32-63
//                    lane 0    lane 1   ...  lane 31    lane 0   ...  lane 31
//                  +---------+---------+   +---------++---------+   +---------+
//   warp 0, rows   | g i f o | g i f o |   | g i f o || g i f o |   | g i f o |   A box is
//   for h[0-31]    | unit 0  | unit 1  |   | unit 31 || unit 32 |   | unit 63 |   32 × 4 registers
//                  +---------+---------+   +---------++---------+   +---------+   of one thread.
//   warp 1, rows   | g i f o | g i f o |   | g i f o || g i f o |   | g i f o |
//   for h[32-63]   | unit 0  | unit 1  |   | unit 31 || unit 32 |   | unit 63 |
//                  +---------+---------+   +---------++---------+   +---------+
//
// All lanes of a warp read the same values of h, which shared memory broadcasts, and use each four
// times. A thread always has four columns. The gradient has four operands and one sum for each
// unit, so there a thread has four units, and a slice is 8 threads and the 32 rows of 8 units.
//
// Packs. Every warp takes part in every GEMM, but only warp p of each block runs the cell for pack
// p, and has its state in registers. A pack is a list of sequences, end to end, so that a warp does
// not idle when a short one ends. PackSequences lays out lengths 7, 5, 4, 2 and 1 for one cluster
// like this:
//
//   step               0  1  2  3  4  5  6  7  8  9
//   pack 0, warp 0     A  A  A  A  A  A  A  D  D  E     Each letter is a Segment, which names the
//   pack 1, warp 1     B  B  B  B  B  C  C  C  C        next. Packs are sorted by length, so those
//   running            2  2  2  2  2  2  2  2  2  1     that still run are always the first few.
//
// Shared memory of each block, with two packs. Everything is a double buffer, indexed by the parity
// of the step (or of the exchange, in a cell of several stages).
//
//   byte 0   partial sums, pack 0, even   Thread t has a vec4 at 16t. There is space for 4
//     2048   partial sums, pack 0, odd    warps, and that of the absent two stays zeros.
//     4096   partial sums, pack 1, even
//     6144   partial sums, pack 1, odd
//     8192   mbarrier, even
//     8200   mbarrier, odd
//     8208   operand, even, pack 0        h[0-31], a gap of 16 bytes, h[32-63], and another gap.
//     8496   operand, even, pack 1
//     8784   operand, odd, pack 0
//     9072   operand, odd, pack 1         The end is at 9360.
//
// An even step, in one block, while both packs run:
//
//   all warps   1. Wait at the even mbarrier until 2 packs × 64 units × 4 bytes have arrived.
//               2. For each pack, multiply a slice of its even operand, into its even partial sums.
//               3. __syncthreads.
//   warp p      4. Add up the slices of pack p, with a lane for each unit, and run the cell.
//               5. Write the new h to the odd operand of every block. Each such store also
//                  counts its bytes at that block's odd mbarrier.
//               6. While those travel, load the next step's inputs and store this step's results.
//
// Nothing says that the odd operand is free to overwrite in 5, and nothing needs to. This step
// could only begin once every block had sent its part of h, which each did after its own 3 in the
// step before, and so after its last read of that buffer. Global memory comes last, because 1 to 5
// are the critical path of the recurrence, and the loads of 6 are not needed until the next 4.
//
// For a stage that reduces over the units, each block sends its own total in 5, and there is no 2.
//
// T is the storage type, of the tensors in global memory. The weights in registers and the operands
// in shared memory are of type Operand, and all else is an Accumulator<T>. The loads and stores in
// access.h and exchange.h exist only for float so far.
#pragma once

#include "operators/recurrent/engine/cuda/access.h"
#include "operators/recurrent/engine/cuda/exchange.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 900

/// One unit's column of a tensor.
template <class T>
struct Column {
  Column() = default;
  __device__ Column(const Located& at, int unit, bool real)
      : top(reinterpret_cast<long long>(at.columns.data) + kBytes<T> * unit),
        pitch(real ? kBytes<T> * at.columns.pitch : 0),
        first(at.first) {}

  __device__ Column InRegisters() const {
    Column kept;
    kept.top = KeepInRegister(top + kBytes<T> * first);
    kept.pitch = KeepInRegister(pitch);
    kept.first = 0;
    return kept;
  }
  __device__ T* At(int row) const {
    return reinterpret_cast<T*>(top + static_cast<long long>(row) * pitch) + first;
  }
  __device__ Accumulator<T> Load(int row) const { return LoadIf(pitch != 0, At(row)); }
  __device__ void Store(int row, Accumulator<T> value) const {
    StoreIf(pitch != 0, At(row), T(value));
  }

  long long top;
  int pitch;  ///< In bytes; 0 if there is no such column.
  int first;  ///< Added last, so that the columns of one tensor share an address.
};

/// What a thread holds of a stage's matrix.
///
/// A block's matrix has a row for each value of the operand and a column for each of its sums, both
/// ordered by unit first. A thread has four columns, and the rows of one slice.
template <class T, class Operand, int kRealOperands, int kRealSums>
struct Slice {
  static constexpr int kOperands = Padded(kRealOperands);
  static constexpr int kSums = Padded(kRealSums);
  static constexpr int kSliceThreads = kWarp * kSums / 4;
  static constexpr int kDepth = kSliceThreads * kOperands;
  static constexpr int kSlicePitch = kDepth + kSliceGapBytes / kBytes<Operand>;

  __device__ static int OffsetOf(int unit) {
    return unit / kSliceThreads * kSlicePitch + unit % kSliceThreads * kOperands;
  }

  __device__ void Load(const StageData& data, int first_unit) {
    const int row_step = data.transposed ? 1 : data.pitch;
    const int column_step = data.transposed ? data.pitch : 1;
    slice_offset = KeepInRegister(threadIdx.x / kSliceThreads * kSlicePitch * kBytes<Operand>);
    const int first_row = threadIdx.x / kSliceThreads * kSliceThreads;
    Repeat<4>([&](int j) {
      const int column = threadIdx.x % kSliceThreads * 4 + j;
      const int unit = first_unit + column / kSums;
      const T* from = static_cast<const T*>(data.matrix) + first_row * row_step +
                      (column % kSums * data.units + unit) * column_step;
      const int rows = unit < data.units ? data.units - first_row : 0;
      Repeat<kDepth>([&](int k) {
        const int row = k % kOperands * data.units + k / kOperands;
        weights[k][j] =
            Operand(IsReal(k, j) && k / kOperands < rows ? __ldg(from + row * row_step) : T(0));
      });
    });
  }

  __device__ float4 Multiply(unsigned operand) const {
    const unsigned slice = operand + slice_offset;
    Accumulator<T> sums[4] = {};
    Repeat<kDepth / 4>([&](int vec4) {
      Operand values[4];
      LoadShared<4>(slice + vec4 * 4 * kBytes<Operand>, values);
      Repeat<4>([&](int k) {
        Repeat<4>([&](int j) {
          if (IsReal(k, j)) sums[j] += values[k] * weights[vec4 * 4 + k][j];
        });
      });
    });
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  /// Padding costs neither a register nor an instruction.
  __device__ static bool IsReal(int row, int column) {
    return row % kOperands < kRealOperands && column % kSums < kRealSums;
  }

  Operand weights[kDepth][4];
  unsigned slice_offset;
};
template <class T, class Operand>
struct Slice<T, Operand, 0, 0> {};

/// What a thread holds of a stage, and of those after it.
template <class Cell, class T, class Operand, int kStage, bool kExists = (kStage < Cell::kStages)>
struct Resident {};

template <class Cell, class T, class Operand, int kStage>
struct Resident<Cell, T, Operand, kStage, true> {
  static constexpr Stage kShape = kShapeOf<Cell, kStage>;
  static constexpr bool kMultiplies = kShape.op == CrossUnitOp::kGemm;
  using Matrix =
      Slice<T, Operand, kMultiplies ? kShape.operands : 0, kMultiplies ? kShape.sums : 0>;

  Matrix matrix;
  Accumulator<T> constants[AtLeastOne(kShape.constants)];
  Accumulator<T> loads[AtLeastOne(kShape.loads)];
  Column<T> sources[AtLeastOne(kShape.loads)];
  Column<T> targets[AtLeastOne(kShape.stores)];
  Column<T> ahead;  // The block's first column of the load that has this lane's number.
  Resident<Cell, T, Operand, kStage + 1> later;
};

/// One thread's work in running a cluster's packs.
template <class Cell, class T, class Operand, int kMaxBlocks>
class ClusterThread {
 public:
  __device__ ClusterThread(const ClusterLaunch& launch, unsigned memory)
      : launch_(launch),
        job_(launch.jobs[blockIdx.y]),
        cell_(CellOf<Cell>(job_)),
        direction_(KeepInRegister(job_.reverse ? -job_.row_stride : job_.row_stride)),
        pack_(kMaxBlocks == 1 ? 0 : KeepInRegister(threadIdx.x / kWarp)),
        operand_bytes_(KeepInRegister(launch.operand_pitch * kBytes<Operand>)),
        partial_(memory),
        exchange_(memory + launch.packs * 2 * kPartialBytes,
                  KeepInRegister(launch.packs * launch.operand_pitch * kBytes<Operand>),
                  KeepInRegister(launch.blocks)),
        unit_(blockIdx.x % launch.blocks * kWarp + Lane()),
        real_(unit_ < job_.stages[0].units) {}

  __device__ __forceinline__ void Run() {
    exchange_.Announce();
    const int first_pack = blockIdx.x / launch_.blocks * launch_.packs;
    const Segment first = Lane() < launch_.packs ? SegmentAt(first_pack + Lane()) : Segment{};
    const auto mine = [&](int value) { return __shfl_sync(~0U, value, pack_); };
    const int steps_of_lane = first.steps;
    const int my_steps = mine(first.steps);
    Enter({mine(first.row), mine(first.length), mine(first.index), mine(first.next), my_steps});
    Prepare<0>(stages_, my_steps > 0);
    // The sums of absent warps stay zeros, which saves a test in each step.
    for (int i = threadIdx.x * kVec4Bytes; i < launch_.packs * 2 * kPartialBytes;
         i += blockDim.x * kVec4Bytes) {
      StoreShared(partial_ + i, {});
    }
    __syncthreads();
    exchange_.Open();
    if (my_steps > 0) Begin();
    for (int step = 0, running = launch_.packs; running > 0; --running) {
      const int end = __shfl_sync(~0U, steps_of_lane, running - 1);
#pragma unroll 1
      for (; step < end; ++step) RunStage<0>(stages_, running);
    }
    exchange_.Close();
  }

 private:
  using Sum = Accumulator<T>;
  template <int kStage>
  using Held = Resident<Cell, T, Operand, kStage>;

  // Far enough ahead for rows to reach L2 from the GPU's memory.
  static constexpr int kPrefetchRows = 4;
  // Whether there are registers to keep addresses in. The largest clusters have none to spare, and
  // a kernel that spills any takes some 9 µs longer for each launch. A generated cell needs none,
  // since its values are at fixed offsets in a few tensors.
  static constexpr bool kSpareRegisters = kMaxBlocks <= 8 && !requires { Cell::kUnits; };
  static constexpr int kVec4Bytes = 4 * kBytes<Sum>;
  static constexpr int kPartialBytes = kMaxBlocks * kWarp * kVec4Bytes;

  __device__ static int Lane() { return threadIdx.x % kWarp; }

  __device__ Segment SegmentAt(int i) const {
    return launch_.segments ? launch_.segments[i] : launch_.few_segments[i];
  }

  __device__ void Enter(const Segment& segment) {
    segment_ = segment;
    if (HasStepRows()) {
      position_ = job_.reverse ? max(segment_.length - 1, 0) : 0;
      segment_.row += static_cast<int>(__ldg(job_.step_rows + position_));
      LookUpNextRow();
    } else if (job_.reverse) {
      segment_.row -= (segment_.length - 1) * direction_;
    }
  }

  // A cell that never has the table saves a register.
  __device__ bool HasStepRows() const {
    if constexpr (requires { Cell::kTakesStepRows; }) return job_.step_rows != nullptr;
    return false;
  }

  __device__ void LookUpNextRow() {
    position_ = max(position_ + (job_.reverse ? -1 : 1), 0);
    direction_ =
        segment_.index + static_cast<int>(__ldg(job_.step_rows + position_)) - segment_.row;
  }

  template <int kStage>
  __device__ __forceinline__ Column<T> ColumnOf(Role role, int k) const {
    return Column<T>(Locate<Cell, kStage>(job_, role, k), unit_, real_);
  }

  template <int kStage>
  __device__ __forceinline__ void Prepare(Held<kStage>& stage, bool runs) {
    if constexpr (kStage < Cell::kStages) {
      constexpr Stage kShape = kShapeOf<Cell, kStage>;
      if constexpr (kShape.op == CrossUnitOp::kGemm) {
        stage.matrix.Load(job_.stages[kStage], unit_ - Lane());
      }
      Repeat<kShape.constants>(
          [&](int k) { stage.constants[k] = ColumnOf<kStage>(Role::kConstant, k).Load(0); });
      if constexpr (kSpareRegisters) {
        Repeat<kShape.loads>(
            [&](int k) { stage.sources[k] = ColumnOf<kStage>(Role::kLoad, k).InRegisters(); });
        Repeat<kShape.stores>(
            [&](int k) { stage.targets[k] = ColumnOf<kStage>(Role::kStore, k).InRegisters(); });
      }
      if constexpr (kShape.loads > 0) {
        stage.ahead = Column<T>(Locate<Cell, kStage>(job_, Role::kLoad, Lane() % kShape.loads),
                                unit_ - Lane(), Lane() < kShape.loads)
                          .InRegisters();
      }
      if (runs) LoadRow<kStage>(stage, segment_.row);
      Prepare<kStage + 1>(stage.later, runs);
    }
  }

  template <int kStage>
  __device__ __forceinline__ void LoadRow(Held<kStage>& stage, int row) {
    if constexpr (kShapeOf<Cell, kStage>.loads > 0) {
      const int later =
          segment_.length > kPrefetchRows + 1 ? row + kPrefetchRows * direction_ : row;
      Repeat<kShapeOf<Cell, kStage>.loads>([&](int k) {
        stage.loads[k] =
            (kSpareRegisters ? stage.sources[k] : ColumnOf<kStage>(Role::kLoad, k)).Load(row);
      });
      if (stage.ahead.pitch != 0) Prefetch(stage.ahead.At(later));
    }
  }

  template <int kStage>
  __device__ __forceinline__ void LoadAll(Held<kStage>& stage) {
    if constexpr (kStage < Cell::kStages) {
      LoadRow<kStage>(stage, segment_.row);
      LoadAll<kStage + 1>(stage.later);
    }
  }

  // Gives every block this unit's operand for a stage, or this block's total of it. `values` is
  // overwritten, and is long enough for the padding.
  template <int kStage>
  __device__ __forceinline__ void Send(Sum* values) const {
    constexpr int kReal = kShapeOf<Cell, kStage>.operands;
    constexpr CrossUnitOp kOp = kShapeOf<Cell, kStage>.op;
    if constexpr (kOp == CrossUnitOp::kGemm) {
      Operand operand[Padded(kReal)];
      Repeat<Padded(kReal)>([&](int k) {
        values[k] = k < kReal && real_ ? values[k] : 0;
        operand[k] = Operand(values[k]);
      });
      exchange_.template Send<Padded(kReal)>(
          operand, pack_ * operand_bytes_ +
                       kBytes<Operand> * Held<kStage % Cell::kStages>::Matrix::OffsetOf(unit_));
    } else if constexpr (kOp != CrossUnitOp::kNone) {
      Repeat<Padded(kReal)>([&](int k) {
        values[k] = k < kReal ? OverWarp<kOp>(real_ ? values[k] : Neutral<kOp, Sum>()) : 0;
      });
      exchange_.template SendShared<Padded(kReal)>(
          values, pack_ * operand_bytes_ + unit_ / kWarp * kVec4Bytes);
    }
  }

  // Starts a sequence.
  __device__ __forceinline__ void Begin() {
    Sum operand[4];
    Repeat<kShapeOf<Cell, 0>.operands>([&](int k) {
      const int column = k * job_.stages[0].units + unit_;
      operand[k] = Load<T>(job_.first_operand, segment_.index, column, real_);
    });
    Repeat<Cell::kStates>(
        [&](int k) { state_[k] = ColumnOf<0>(Role::kFirstState, k).Load(segment_.index); });
    Send<0>(operand);
  }

  // Ends one, and starts the next of the pack.
  __device__ __forceinline__ void End(const Sum* operand) {
    Repeat<kShapeOf<Cell, 0>.operands>([&](int k) {
      Store(job_.last_operand, segment_.index, k * job_.stages[0].units + unit_, real_,
            T(operand[k]));
    });
    Repeat<Cell::kStates>([&](int k) {
      if (LocationOf<Cell, 0>(Role::kLastState, k).tensor < 0) return;
      ColumnOf<0>(Role::kLastState, k).Store(segment_.index, state_[k]);
    });
    if (segment_.next < 0) return;
    Enter(SegmentAt(segment_.next));
    LoadAll<0>(stages_);
    Begin();
  }

  // Combines the totals of all blocks.
  template <int kSums, CrossUnitOp kOp>
  __device__ __forceinline__ void GatherTotals(unsigned operands, Sum* sums) const {
    Repeat<kSums>([&](int k) { sums[k] = Neutral<kOp, Sum>(); });
    Repeat<(Cell::kUnits + kWarp - 1) / kWarp>([&](int block) {
      Sum totals[kSums];
      LoadShared<kSums>(operands + pack_ * operand_bytes_ + block * kVec4Bytes, totals);
      Repeat<kSums>([&](int k) { sums[k] = Combined<kOp>(sums[k], totals[k]); });
    });
  }

  // Adds up this lane's sums over the slices.
  template <int kSums>
  __device__ __forceinline__ void Gather(unsigned partial, Sum* sums) const {
    constexpr int kSlices = kMaxBlocks * 4 / kSums;
    constexpr int kChains = kSlices == 1 ? 1 : (kSums == 4 || kSlices == 2 ? 2 : 4);
    const unsigned first = partial + pack_ * 2 * kPartialBytes + Lane() * kSums * kBytes<Sum>;
    Sum chains[kChains][kSums];
    Repeat<kSlices>([&](int slice) {
      Sum terms[kSums];
      LoadShared<kSums>(first + slice * kWarp * kSums * kBytes<Sum>, terms);
      Repeat<kSums>([&](int k) {
        Sum& chain = chains[slice % kChains][k];
        chain = slice < kChains ? terms[k] : chain + terms[k];
      });
    });
    Repeat<kSums>([&](int k) {
      sums[k] = chains[0][k];
      if constexpr (kChains > 1) sums[k] += chains[1][k];
      if constexpr (kChains == 4) sums[k] += chains[2][k] + chains[3][k];
    });
  }

  template <int kStage>
  __device__ __forceinline__ void RunStage(Held<kStage>& stage, int running) {
    constexpr Stage kShape = kShapeOf<Cell, kStage>;
    constexpr bool kLast = kStage + 1 == Cell::kStages;
    // The sums take turns too, so that a __syncthreads lies between a read and the next write.
    const unsigned partial = partial_ + exchange_.Parity() * kPartialBytes;
    unsigned operands = 0;
    if constexpr (kShape.op != CrossUnitOp::kNone) {
      const int senders = kShape.Reduces() ? blockDim.x / kWarp : blockDim.x;
      operands = exchange_.Receive(running * senders * Padded(kShape.operands) *
                                   (kShape.Reduces() ? kBytes<Sum> : kBytes<Operand>));
      if constexpr (kShape.op == CrossUnitOp::kGemm) {
#pragma unroll 1
        for (int pack = 0; pack < (kMaxBlocks == 1 ? 1 : running); ++pack) {
          StoreShared(partial + pack * 2 * kPartialBytes + threadIdx.x * kVec4Bytes,
                      stage.matrix.Multiply(operands + pack * operand_bytes_));
        }
      }
      // This also keeps an idle warp from missing a turn of the barrier.
      __syncthreads();
    }

    if (kMaxBlocks == 1 || pack_ < running) {
      Sum sums[4], stores[AtLeastOne(kShape.stores)], next[4];
      if constexpr (kShape.op == CrossUnitOp::kGemm) Gather<Padded(kShape.sums)>(partial, sums);
      if constexpr (kShape.Reduces()) GatherTotals<Padded(kShape.sums), kShape.op>(operands, sums);
      RunCell<kStage>(cell_, Unit<Sum>{sums, stage.loads, stage.constants, state_, stores, next});
      const bool goes_on = segment_.length > 1;
      if (__builtin_expect(!kLast || goes_on, 1)) Send<kStage + 1>(next);
      if (goes_on) LoadRow<kStage>(stage, segment_.row + direction_);
      Repeat<kShape.stores>([&](int k) {
        (kSpareRegisters ? stage.targets[k] : ColumnOf<kStage>(Role::kStore, k))
            .Store(segment_.row, stores[k]);
      });
      if constexpr (kLast) {
        segment_.row += direction_;
        if (HasStepRows() && goes_on) LookUpNextRow();
        if (__builtin_expect(--segment_.length == 0, 0)) End(next);
      }
    }
    if constexpr (!kLast) RunStage<kStage + 1>(stage.later, running);
  }

  const ClusterLaunch& launch_;
  const Recurrence& job_;
  const Cell cell_;
  int direction_;     // From this step's row to the next.
  int position_ = 0;  // That of the next step in `step_rows`.
  const int pack_;
  const int operand_bytes_;
  const unsigned partial_;
  Exchange<kMaxBlocks> exchange_;
  const int unit_;
  const bool real_;  // Else the unit only pads the last block.
  Segment segment_;  // Its row and length move on with each step.
  Sum state_[AtLeastOne(Cell::kStates)];
  Held<0> stages_;
};

#endif

template <class Cell, class T, class Operand, int kMaxBlocks>
__global__ void __launch_bounds__(kMaxBlocks* kWarp, 1)
    ClusterKernel(const __grid_constant__ ClusterLaunch launch) {
#if __CUDA_ARCH__ >= 900
  ClusterThread<Cell, T, Operand, kMaxBlocks>(launch, SharedMemory()).Run();
#endif
}

}  // namespace lodflow::recurrent
