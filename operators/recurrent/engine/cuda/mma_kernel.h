// A persistent RNN kernel on tensor cores, for thread block clusters. As in cluster_kernel.h, one
// launch runs all steps, a cluster owns whole sequences, and its blocks divide the units. Here a
// block multiplies 8 sequences at a time, a *tile*, and warp w runs the cell for sequence w of each
// tile. The tiles take turns, so that one's values travel while the next computes. The kernel is
// compiled at run time, for one MmaShape.
//
// The drawings are for an LSTM of 256 units on 4 blocks, and show what block 1 does. The forward
// cell has one operand and four sums for each unit, and its gradient has four operands and one sum.
// The blocks exchange whichever is fewer, and in both cases hold the same weights:
//
//   forward: all-gather the operands              gradient: reduce-scatter the sums
//
//   1. Send its 64 values of h to all blocks.     1. Keep its 4 × 64 gradients of gates.
//   2. Wait for all 256.                          2. __syncthreads.
//   3. Multiply them into its 4 × 64 sums.        3. Multiply them into a term of all 256 sums.
//   4. Leave those in shared memory.              4. Send each block the terms for its units.
//   5. __syncthreads.                             5. Wait for the 4 terms of its own 64 sums.
//   6. Run the cell.                              6. Add them up, and run the cell.
//
// No buffer is overwritten while it is read. For those of the Exchange, see exchange.h. Forward, no
// warp gets past 2 before every warp has done its 6 of the step before. In the gradient, a warp can
// get past 5 while another is still in 3, so the operands have two buffers.
//
// A warp works through a pack of sequences. To give all packs equally many steps, a sequence may be
// cut in two (see WrapSequences). One warp then hands its states over to another in global memory.
//
// Because a gradient's operands stay in one block, a warp can scale them for float16 by itself.
#pragma once

#include "operators/recurrent/engine/cuda/exchange.h"
#include "operators/recurrent/engine/cuda/warp_matrix.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 900

/// Where a warp is in one of its packs. All lanes have the same.
template <bool kHasStepRows>
struct PackPosition {
  __device__ bool Runs() const { return left > 0; }

  __device__ void Enter(const Recurrence& job, const Piece& piece, int its_number) {
    number = its_number;
    first_row = piece.row;
    left = piece.end - piece.begin;
    last_place = max(job.reverse ? piece.length - piece.end : piece.end - 1, 0);
    Repeat<kAhead>([&](int k) { rows[k] = RowAt(job, k); });
  }
  __device__ void Advance(const Recurrence& job) {
    --left;
    Repeat<kAhead - 1>([&](int k) { rows[k] = rows[k + 1]; });
    rows[kAhead - 1] = RowAt(job, kAhead - 1);
  }
  /// The row of a later step, or of the last.
  __device__ int RowAt(const Recurrence& job, int later) const {
    const int after = max(left - 1 - later, 0);
    const int t = last_place + (job.reverse ? after : -after);
    return first_row + (kHasStepRows && job.step_rows != nullptr
                            ? static_cast<int>(__ldg(job.step_rows + t))
                            : t * job.row_stride);
  }

  static constexpr int kAhead = 3;
  int number;  ///< Of its piece.
  int first_row;
  int last_place;  ///< Where in the sequence the piece's last step is.
  int left;
  int rows[kAhead];  ///< Of this step, and the next ones.
};

template <class Cell, class Operand, int kBlockUnits, int kTiles, bool kScatters>
class MmaThread {
 public:
  __device__ MmaThread(const MmaLaunch& launch, unsigned memory)
      : launch_(launch), job_(launch.jobs[blockIdx.y]), memory_(memory) {}

  __device__ __forceinline__ void Run() {
    const int first_pack = blockIdx.x / kBlocks * kTiles * kMmaWarps;
    const int steps = __reduce_max_sync(
        ~0U, Lane() < kTiles * kMmaWarps ? PieceAt(first_pack + Lane()).steps : 0);
    Repeat<kTiles>([&](int t) {
      tiles_[t].memory = memory_ + t * kTileBytes;
      tiles_[t].exchange = {tiles_[t].memory, kRemoteBytes, kBlocks};
      const int pack = first_pack + t * kMmaWarps + Warp();
      tiles_[t].pack.Enter(job_, PieceAt(pack), pack);
    });
    Exchange<kBlocks>::Announce();
    Prepare<0>(stages_);
    Exchange<kBlocks>::Open();
    Repeat<kTiles>([&](int t) {
      Operands<0> first;
      Begin(t, first);
      if (steps > 0) StartStage<0>(stages_, tiles_[t], first);
    });
#pragma unroll 1
    for (int left = steps; left > 0; --left) RunStage<0>(stages_, left > 1);
    Exchange<kBlocks>::Close();
  }

 private:
  static constexpr MmaLayout Layout() {
    Stage stages[Cell::kStages];
    for (int s = 0; s < Cell::kStages; ++s) stages[s] = Cell::Shape(s);
    return {{Cell::kUnits, kBlockUnits, kTiles, Operand::kParts, kScatters},
            stages,
            Cell::kStages,
            Cell::kStates};
  }
  template <int kStage>
  static constexpr MmaLayout::Gemm kGemmOf = Layout().gemms[kStage % Cell::kStages];
  static constexpr int kBlocks = Layout().blocks;
  static constexpr int kTileBytes = Layout().tile_bytes;
  static constexpr int kEach = Layout().lane_units;
  static constexpr int kRemoteBytes = Layout().remote_bytes;
  static constexpr int kLocalAt = Layout().local_at, kLocalBytes = Layout().local_bytes;
  static constexpr int kStagingAt = Layout().staging_at, kStagingPitch = Layout().staging_pitch;
  static constexpr bool kScales = kScatters && Operand::kNeedsScale;

  /// What a thread holds of a tile.
  struct Tile {
    __device__ unsigned Local() const {
      return memory + kLocalAt + (kScatters ? exchange.Parity() * kLocalBytes : 0);
    }

    unsigned memory;
    Exchange<kBlocks> exchange;
    PackPosition<Cell::kHasStepRows> pack;
    float state[kEach][AtLeastOne(Cell::kStates)];
  };

  /// What a thread holds of a stage, and of those after it.
  template <int kStage, bool kExists = (kStage < Cell::kStages)>
  struct Held {};
  template <int kStage>
  struct Held<kStage, true> {
    WarpMatrix<Operand, kGemmOf<kStage>.down, kGemmOf<kStage>.across, kGemmOf<kStage>.in_registers>
        matrix;
    float constants[kEach][AtLeastOne(kShapeOf<Cell, kStage>.constants)];
    float loads[kTiles][kEach][AtLeastOne(kShapeOf<Cell, kStage>.loads)];
    // The lanes lie over the block's units of all loads, so that one prefetch reaches them.
    long long ahead;
    int ahead_pitch;
    Held<kStage + 1> later;
  };
  template <int kStage>
  using Operands = float[kEach][AtLeastOne(kShapeOf<Cell, kStage>.operands)];

  __device__ static int Lane() { return threadIdx.x % kWarp; }
  __device__ static int Warp() { return threadIdx.x / kWarp; }
  __device__ static int Rank() { return blockIdx.x % kBlocks; }
  /// A lane's units, counted in the block and in the cell.
  __device__ static int OwnUnit(int e) { return e * kWarp + Lane(); }
  __device__ static int UnitOf(int e) { return Rank() * kBlockUnits + OwnUnit(e); }
  __device__ static bool InBlock(int e) {
    return (e + 1) * kWarp <= kBlockUnits || OwnUnit(e) < kBlockUnits;
  }
  __device__ static bool IsReal(int e) {
    return InBlock(e) && (Cell::kUnits % kBlockUnits == 0 || UnitOf(e) < Cell::kUnits);
  }

  __device__ Piece PieceAt(int i) const {
    return launch_.pieces ? launch_.pieces[i] : launch_.few_pieces[i];
  }

  template <int kStage>
  __device__ __forceinline__ float Read(Role role, int k, int row, int e, bool wanted) const {
    return LoadRaw<float>(Locate<Cell, kStage>(job_, role, k).After(e * kWarp), row, UnitOf(0),
                          wanted & IsReal(e));
  }
  template <int kStage>
  __device__ __forceinline__ void Write(Role role, int k, int row, int e, bool wanted,
                                        float value) const {
    StoreValue<Cell>(Locate<Cell, kStage>(job_, role, k).After(e * kWarp), row, UnitOf(0),
                     wanted & IsReal(e), value);
  }

  /// A warp's first sum and first k, counted in the block's GEMM.
  template <int kStage>
  __device__ static int FirstSum() {
    constexpr MmaLayout::Gemm kGemm = kGemmOf<kStage>;
    return Warp() / kGemm.splits * kGemm.down * 16;
  }
  template <int kStage>
  __device__ static int FirstK() {
    constexpr MmaLayout::Gemm kGemm = kGemmOf<kStage>;
    return Warp() % kGemm.splits * kGemm.across * 16;
  }

  // Sums are ordered by block, gate and unit, and operands by block, unit and gate.
  template <int kStage>
  __device__ __forceinline__ void LoadMatrix(Held<kStage>& stage) const {
    constexpr Stage kShape = kShapeOf<Cell, kStage>;
    constexpr MmaLayout::Gemm kGemm = kGemmOf<kStage>;
    const StageData& data = job_.stages[kStage];
    const int row_step = data.transposed ? 1 : data.pitch;
    const int column_step = data.transposed ? data.pitch : 1;
    stage.matrix.Fill(memory_ + kGemm.spilled_at, [&](unsigned k, unsigned sum) {
      sum += FirstSum<kStage>();
      const bool exists = sum < kGemm.sums;
      k += FirstK<kStage>() + (kScatters ? Rank() * kGemm.depth : 0);
      sum += kScatters ? 0 : Rank() * kGemm.sums;
      const int from = k / kShape.operands;
      const int to = sum / (kShape.sums * kBlockUnits) * kBlockUnits + sum % kBlockUnits;
      const int row = k % kShape.operands * Cell::kUnits + from;
      const int column = sum / kBlockUnits % kShape.sums * Cell::kUnits + to;
      const float* weight =
          static_cast<const float*>(data.matrix) + (row * row_step + column * column_step);
      return exists & (from < Cell::kUnits) & (to < Cell::kUnits) ? __ldg(weight) : 0.F;
    });
  }

  template <int kStage>
  __device__ __forceinline__ void Prepare(Held<kStage>& stage) {
    if constexpr (kStage < Cell::kStages) {
      constexpr Stage kShape = kShapeOf<Cell, kStage>;
      if constexpr (kShape.op == CrossUnitOp::kGemm) LoadMatrix<kStage>(stage);
      Repeat<kEach>([&](int e) {
        Repeat<kShape.constants>(
            [&](int k) { stage.constants[e][k] = Read<kStage>(Role::kConstant, k, 0, e, true); });
      });
      if constexpr (kShape.loads > 0) {
        constexpr int kGaps = AtLeastOne(kWarp / kShape.loads - 1);
        const Located at = Locate<Cell, kStage>(job_, Role::kLoad, Lane() % kShape.loads);
        const int own = min(Lane() / kShape.loads, kGaps) * (kBlockUnits - 1) / kGaps;
        stage.ahead = KeepInRegister(reinterpret_cast<long long>(
            AddressOfValue<float>(at, 0, min(Rank() * kBlockUnits + own, Cell::kUnits - 1))));
        stage.ahead_pitch = KeepInRegister(at.columns.pitch * (at.narrow ? 2 : 4));
      }
      Prepare<kStage + 1>(stage.later);
    }
  }

  // Loads the inputs of this step or the next, and has those of the one after come to L2.
  template <int kStage>
  __device__ __forceinline__ void LoadRow(Held<kStage>& stage, int t, int later) {
    const auto& pack = tiles_[t].pack;
    Repeat<kShapeOf<Cell, kStage>.loads>([&](int k) {
      Repeat<kEach>([&](int e) {
        stage.loads[t][e][k] = Read<kStage>(Role::kLoad, k, pack.rows[later], e, pack.left > later);
      });
    });
    if (kShapeOf<Cell, kStage>.loads > 0 && stage.ahead_pitch != 0)
      Prefetch(reinterpret_cast<const void*>(
          stage.ahead + static_cast<long long>(pack.rows[later + 1]) * stage.ahead_pitch));
  }

  __device__ int HandoverOf(const Piece& piece) const {
    return (piece.handover * gridDim.y + blockIdx.y) * kBlocks + Rank();
  }
  // Calls `visit(value, its place in a handover)` for all that one step leaves to the next.
  template <class Visit>
  __device__ __forceinline__ void ForEachHandedOver(const Piece& piece, Tile& tile,
                                                    Operands<0>& operands,
                                                    const Visit& visit) const {
    constexpr int kCount = Cell::kStates + kShapeOf<Cell, 0>.operands;
    float* place = launch_.handover_values + HandoverOf(piece) * kCount * kEach * kWarp + Lane();
    Repeat<kCount * kEach>([&](int i) {
      const int e = i / kCount, k = i % kCount;
      visit(k < Cell::kStates ? tile.state[e][k] : operands[e][k - Cell::kStates],
            place + i * kWarp);
    });
  }

  // Starts a pack's piece, if it has one left.
  __device__ __forceinline__ void Begin(int t, Operands<0>& operands) {
    Tile& tile = tiles_[t];
    const Piece piece = PieceAt(tile.pack.number);
    const bool runs = tile.pack.Runs();
    LoadFirstRows<0>(stages_, t);
    if (runs && piece.begin > 0) {
      for (unsigned there = 0; there == 0;) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                     : "=r"(there)
                     : "l"(launch_.handed_over + HandoverOf(piece))
                     : "memory");
      }
      return ForEachHandedOver(piece, tile, operands,
                               [](float& value, float* place) { value = __ldcg(place); });
    }
    Repeat<kEach>([&](int e) {
      Repeat<kShapeOf<Cell, 0>.operands>([&](int k) {
        operands[e][k] = Load<float>(job_.first_operand, piece.index, k * Cell::kUnits + UnitOf(e),
                                     runs & IsReal(e));
      });
      Repeat<Cell::kStates>(
          [&](int k) { tile.state[e][k] = Read<0>(Role::kFirstState, k, piece.index, e, runs); });
    });
  }

  __device__ __forceinline__ void End(Tile& tile, Operands<0>& operands) const {
    const Piece piece = PieceAt(tile.pack.number);
    if (piece.end < piece.length) {
      ForEachHandedOver(piece, tile, operands, [](float value, float* place) { *place = value; });
      __syncwarp();
      if (Lane() == 0)
        asm volatile(
            "st.release.gpu.global.u32 [%0], 1;" ::"l"(launch_.handed_over + HandoverOf(piece))
            : "memory");
      return;
    }
    Repeat<kEach>([&](int e) {
      Repeat<kShapeOf<Cell, 0>.operands>([&](int k) {
        Store(job_.last_operand, piece.index, k * Cell::kUnits + UnitOf(e), IsReal(e),
              operands[e][k]);
      });
      Repeat<Cell::kStates>(
          [&](int k) { Write<0>(Role::kLastState, k, piece.index, e, true, tile.state[e][k]); });
    });
  }

  template <int kStage>
  __device__ __forceinline__ void LoadFirstRows(Held<kStage>& stage, int t) {
    if constexpr (kStage < Cell::kStages) {
      LoadRow<kStage>(stage, t, 0);
      LoadFirstRows<kStage + 1>(stage.later, t);
    }
  }

  // Does what comes before the exchange in a stage, given a sequence's operands. They are
  // overwritten.
  template <int kStage>
  __device__ __forceinline__ void StartStage(const Held<kStage>& stage, const Tile& tile,
                                             Operands<kStage>& values) const {
    constexpr int kCount = kShapeOf<Cell, kStage>.operands;
    constexpr CrossUnitOp kOp = kShapeOf<Cell, kStage>.op;
    Repeat<kEach * kCount>([&](int i) {
      float& value = values[i / kCount][i % kCount];
      if (!IsReal(i / kCount)) value = kOp == CrossUnitOp::kMax ? Neutral<kOp, float>() : 0;
    });
    if constexpr (kOp == CrossUnitOp::kGemm && kScatters) {
      constexpr int kPitch = OperandPitch(kGemmOf<kStage>.depth);
      WriteOperands<kStage>(tile.Local() + Warp() * kPitch, kMmaWarps * kPitch, values);
      __syncthreads();
      Multiply<kStage>(stage, tile, tile.Local());
    } else if constexpr (kOp == CrossUnitOp::kGemm) {
      SendOperands<kStage>(tile, values);
    } else if constexpr (kOp != CrossUnitOp::kNone) {
      float totals[4] = {};
      Repeat<kCount>([&](int k) {
        totals[k] = values[0][k];
        Repeat<kEach - 1>([&](int e) { totals[k] = Combined<kOp>(totals[k], values[e + 1][k]); });
        totals[k] = OverWarp<kOp>(totals[k]);
      });
      tile.exchange.template SendShared<Padded(kCount)>(totals, (Warp() * kBlocks + Rank()) * 16);
    }
  }

  // Does the rest, and returns the address of the terms of the sums.
  template <int kStage>
  __device__ __forceinline__ unsigned FinishStage(const Held<kStage>& stage, Tile& tile) const {
    constexpr Stage kShape = kShapeOf<Cell, kStage>;
    constexpr int kReceived = kShape.Reduces() ? kMmaWarps * kBlocks * 4 * Padded(kShape.operands)
                                               : kGemmOf<kStage>.received_bytes;
    if constexpr (kShape.op == CrossUnitOp::kNone) {
      return 0;
    } else if constexpr (kScatters || kShape.Reduces()) {
      return tile.exchange.Receive(kReceived);
    } else {
      Multiply<kStage>(stage, tile, tile.exchange.Receive(kReceived));
      __syncthreads();
      return tile.Local();
    }
  }

  template <int kStage>
  __device__ __forceinline__ void WriteOperands(unsigned row, int part_bytes,
                                                Operands<kStage>& values) const {
    constexpr int kCount = kShapeOf<Cell, kStage>.operands;
    if constexpr (kScales) ScaleRow<kEach * kCount>(values[0], row + 2 * kCount * kBlockUnits);
    Repeat<kEach>([&](int e) {
      if (!InBlock(e)) return;
      const unsigned to = row + 2 * kCount * OwnUnit(e);
      if constexpr (kCount % 2 == 0) {
        Repeat<kCount / 2>([&](int k) {
          StorePair<Operand>(to + 4 * k, part_bytes, values[e][2 * k], values[e][2 * k + 1]);
        });
      } else {
        Repeat<kCount>([&](int k) { StoreSingle<Operand>(to + 2 * k, part_bytes, values[e][k]); });
      }
    });
  }

  // A row passes through shared memory, so that it can leave in pieces of 16 bytes.
  template <int kStage>
  __device__ __forceinline__ void SendOperands(const Tile& tile, Operands<kStage>& values) const {
    constexpr int kPitch = OperandPitch(kGemmOf<kStage>.depth);
    constexpr int kOwnBytes = 2 * kShapeOf<Cell, kStage>.operands * kBlockUnits;
    constexpr unsigned kPieces = Operand::kParts * kOwnBytes / 16;
    constexpr int kRounds = (kPieces * kBlocks + kWarp - 1) / kWarp;
    const unsigned row = tile.memory + kStagingAt + Warp() * kStagingPitch;
    WriteOperands<kStage>(row, kOwnBytes, values);
    __syncwarp();
    float pieces[kRounds][4];
    Repeat<kRounds>([&](int round) {
      LoadShared<4>(row + (round * kWarp + Lane()) % kPieces * 16, pieces[round]);
    });
    Repeat<kRounds>([&](int round) {
      const unsigned i = round * kWarp + Lane(), at = i % kPieces * 16;
      if (i >= kPieces * kBlocks) return;
      // Each block starts with another, so that they do not all send to one at once.
      tile.exchange.template SendOne<4>(
          (i / kPieces + Rank() + 1) % kBlocks, pieces[round],
          (at / kOwnBytes * kMmaWarps + Warp()) * kPitch + Rank() * kOwnBytes + at % kOwnBytes);
    });
  }

  // The sums go to [terms][sequences][gates × units of the block], in the block that has their
  // units.
  template <int kStage>
  __device__ __forceinline__ void Multiply(const Held<kStage>& stage, const Tile& tile,
                                           unsigned operands) const {
    constexpr MmaLayout::Gemm kGemm = kGemmOf<kStage>;
    constexpr int kPitch = OperandPitch(kGemm.depth);
    constexpr int kOwnSums = kShapeOf<Cell, kStage>.sums * kBlockUnits;
    const int term = Warp() % kGemm.splits + (kScatters ? Rank() * kGemm.splits : 0);
    stage.matrix.template Multiply<1>(
        operands + 2 * FirstK<kStage>(), kPitch, kMmaWarps * kPitch,
        [&](int sequence, unsigned sum, float* v) {
          sum += FirstSum<kStage>();
          if (kGemm.down * 16 * kMmaWarps > kGemm.sums * kGemm.splits && sum >= kGemm.sums) return;
          const int at = (term * kMmaWarps + sequence) * kGemm.sums_pitch +
                         (kScatters ? sum % kOwnSums : sum) * 4;
          if constexpr (kScales) Unscale(v, operands + sequence * kPitch + 2 * kGemm.depth);
          if constexpr (kScatters) {
            tile.exchange.template SendOne<4>(sum / kOwnSums, v, at);
          } else {
            StoreShared(tile.Local() + at, {v[0], v[1], v[2], v[3]});
          }
        });
  }

  template <int kStage>
  __device__ __forceinline__ void GatherSums(unsigned from, int e, float* sums) const {
    constexpr Stage kShape = kShapeOf<Cell, kStage>;
    constexpr MmaLayout::Gemm kGemm = kGemmOf<kStage>;
    constexpr int kTerms = kShape.Reduces() ? kBlocks : kGemm.terms;
    constexpr CrossUnitOp kOp = kShape.Reduces() ? kShape.op : CrossUnitOp::kSum;
    Repeat<kShape.sums>([&](int k) {
      float terms[AtLeastOne(kTerms)];
      Repeat<kTerms>([&](int i) {
        LoadShared<1>(
            from + (kShape.Reduces() ? (Warp() * kBlocks + i) * 16 + 4 * k
                                     : (i * kMmaWarps + Warp()) * kGemm.sums_pitch +
                                           4 * (k * kBlockUnits + (InBlock(e) ? OwnUnit(e) : 0))),
            terms + i);
      });
      Repeat<kTerms - 1>([&](int i) {
        const int last = kTerms - 1 - i;
        terms[(last - 1) / 2] = Combined<kOp>(terms[(last - 1) / 2], terms[last]);
      });
      sums[k] = terms[0];
    });
  }

  template <int kStage>
  __device__ __forceinline__ void RunTile(Held<kStage>& stage, int t, bool goes_on) {
    constexpr Stage kShape = kShapeOf<Cell, kStage>;
    constexpr bool kLast = kStage + 1 == Cell::kStages;
    Tile& tile = tiles_[t];
    const unsigned terms = FinishStage<kStage>(stage, tile);
    float sums[kEach][AtLeastOne(kShape.sums)], stores[kEach][AtLeastOne(kShape.stores)];
    Operands<kStage + 1> next;
    Repeat<kEach>([&](int e) { GatherSums<kStage>(terms, e, sums[e]); });
    WithCell(CellOf<Cell>(job_), [&](const Cell& cell) {
      Repeat<kEach>([&](int e) {
        WidenLoads<Cell, kStage>(job_, stage.loads[t][e]);
        cell.template Run<kStage>(Unit<float>{sums[e], stage.loads[t][e], stage.constants[e],
                                              tile.state[e], stores[e], next[e]});
      });
    });

    const int row = tile.pack.rows[0];
    const bool ran = tile.pack.Runs();
    LoadRow<kStage>(stage, t, 1);
    if constexpr (kLast) {
      tile.pack.Advance(job_);
      if (__builtin_expect(tile.pack.left == 0, 0)) {
        End(tile, next);
        const int following = PieceAt(tile.pack.number).next;
        if (following >= 0) tile.pack.Enter(job_, PieceAt(following), following);
        Begin(t, next);
      }
    }
    const auto store = [&] {
      Repeat<kShape.stores * kEach>([&](int i) {
        Write<kStage>(Role::kStore, i / kEach, row, i % kEach, ran, stores[i % kEach][i / kEach]);
      });
    };
    // The stores come last, unless their values would take registers from a GEMM.
    if constexpr (kScatters) store();
    if constexpr (kLast) {
      if (goes_on) StartStage<0>(stages_, tile, next);
    } else {
      StartStage<kStage + 1>(stage.later, tile, next);
    }
    if constexpr (!kScatters) store();
  }

  template <int kStage>
  __device__ __forceinline__ void RunStage(Held<kStage>& stage, bool goes_on) {
    Repeat<kTiles>([&](int t) { RunTile<kStage>(stage, t, goes_on); });
    if constexpr (kStage + 1 < Cell::kStages) RunStage<kStage + 1>(stage.later, goes_on);
  }

  const MmaLaunch& launch_;
  const Recurrence& job_;
  const unsigned memory_;
  Tile tiles_[kTiles];
  Held<0> stages_;
};

#endif

template <class Cell, class Operand, int kBlockUnits, int kTiles, bool kScatters>
__global__ void __launch_bounds__(kMmaWarps* kWarp, 1)
    MmaKernel(const __grid_constant__ MmaLaunch launch) {
#if __CUDA_ARCH__ >= 900
  MmaThread<Cell, Operand, kBlockUnits, kTiles, kScatters>(launch, SharedMemory()).Run();
#endif
}

}  // namespace lodflow::recurrent
