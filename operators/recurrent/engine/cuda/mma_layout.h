// How mma_kernel.h divides a cell among its warps, registers and shared memory. The host computes
// the same, to choose a shape and to launch it.
#pragma once

#include "operators/recurrent/engine/cuda/launch.h"

namespace lodflow::recurrent {

/// Those of a block, which are as many as the sequences of a tile.
inline constexpr int kMmaWarps = 8;
inline constexpr int kMaxMmaBlocks = 16;
/// One fragment of weights for each thread of a block.
inline constexpr int kFragmentBytes = kMmaWarps * kWarp * 16;

/// The bytes of a row of 16-bit operands. An odd multiple of 32 starts four rows in different
/// banks, and there is room for a scale.
constexpr int OperandPitch(int depth) { return ((depth / 16 + 1) | 1) * 32; }
/// A warp with few tiles of sums cuts each into several, to hide the latency of the instruction.
constexpr int ChainsFor(int tiles) { return tiles < 4 ? 4 / tiles + tiles / 3 : 1; }

/// What grid_kernel.h needs for operands of so many 16-bit parts, or of none. A warp has 8
/// fragments in registers for every 64 rows of a tile.
constexpr int TileColumns(int parts) { return parts == 1 ? 2 * kTileColumns : kTileColumns; }
constexpr int StagedRows(int parts) { return parts == 1 ? 32 : 16; }
constexpr int StagingBytes(int parts) {
  return parts == 0 ? 4 * kTileFloats : 2 * parts * StagedRows(parts) * OperandPitch(256);
}
constexpr int SpilledBytes(int parts, int depth) {
  return parts > 1 ? depth / 16 * kFragmentBytes : 0;
}

/// The steps from `begin` to `end` of a sequence, in a pack. If they are not all of them, another
/// pack has the others, and the two meet at a *handover*.
struct Piece : Segment {
  int begin;
  int end;
  int handover;
};

inline constexpr int kFewPieces = 64;

/// All steps of some jobs over the same sequences. blockIdx.y is the job.
struct MmaLaunch {
  Recurrence jobs[kMaxJobs];
  /// The first piece of each pack, and then the others. If it is null, they are in `few_pieces`.
  const Piece* pieces;
  Piece few_pieces[kFewPieces];
  /// For each handover, job and block: a word that is 0 until the values are there, and the values.
  unsigned* handed_over;
  float* handover_values;
};

struct MmaShape {
  int units;
  int block_units;  ///< A multiple of 16.
  int tiles;        ///< Of sequences, in a cluster.
  int parts;        ///< Of an operand.
  bool scatters;    ///< Whether the blocks exchange sums, and not operands.
};

struct MmaLayout : MmaShape {
  /// A block's GEMM in one stage.
  struct Gemm {
    int sums = 0;    ///< For each sequence.
    int depth = 0;   ///< The values of k.
    int splits = 1;  ///< So many warps divide k.
    int down = 0;    ///< A warp's tiles of 16 sums,
    int across = 0;  ///< and of 16 values of k.
    int in_registers = 0;
    int spilled_at = 0;      ///< Where the other fragments are.
    int terms = 0;           ///< How many partial sums a unit adds up.
    int sums_pitch = 0;      ///< In bytes.
    int received_bytes = 0;  ///< For one tile.
  };

  constexpr MmaLayout(const MmaShape& shape, const Stage* stages, int count, int states)
      : MmaShape(shape),
        blocks((units + block_units - 1) / block_units),
        lane_units((block_units + kWarp - 1) / kWarp) {
    int fragments = 0, held = states, constants = 0, busiest = 0;
    for (int s = 0; s < count; ++s) {
      held += stages[s].loads;
      constants += stages[s].constants;
      if (stages[s].Reduces()) remote_bytes = Larger(remote_bytes, kMmaWarps * blocks * 16);
      if (stages[s].op != CrossUnitOp::kGemm) continue;
      const Gemm& gemm = gemms[s] = Divide(stages[s]);
      fragments += gemm.down * gemm.across * parts;
      busiest = Larger(busiest, 4 * gemm.down * (ChainsFor(gemm.down) + (parts > 1)) + 8 * parts);
    }
    // The weights get the registers that an estimate of all else leaves.
    const int others = 52 + busiest + tiles * (lane_units * held + 8) + lane_units * constants;
    const int room = Larger(255 - others, 0) / 4;
    fits_registers = others <= 220;
    local_at = kBarrierBytes + 2 * remote_bytes;
    staging_at = local_at + (scatters ? 2 : 1) * local_bytes;
    tile_bytes = staging_at + kMmaWarps * staging_pitch;
    bytes = tiles * tile_bytes;
    for (Gemm& gemm : gemms) {
      const int own = gemm.down * gemm.across * parts;
      gemm.in_registers = room >= fragments ? own : own * room / fragments;
      gemm.spilled_at = bytes;
      bytes += (own - gemm.in_registers) * kFragmentBytes;
    }
  }

  int blocks;
  int lane_units;  ///< A lane runs so many units of a sequence.
  Gemm gemms[kMaxStages] = {};
  bool fits_registers = false;

  // Each tile's shared memory has the barriers and two buffers of an Exchange, then what the warps
  // of a block pass to each other, and a row for each sequence's operands on their way out. The
  // weights come after the last tile.
  int remote_bytes = 0;
  int local_at = 0;
  int local_bytes = 0;
  int staging_at = 0;
  int staging_pitch = 0;
  int tile_bytes = 0;
  int bytes = 0;

 private:
  static constexpr int Larger(int a, int b) { return a < b ? b : a; }

  constexpr Gemm Divide(const Stage& stage) {
    Gemm gemm = {.sums = stage.sums * block_units * (scatters ? blocks : 1),
                 .depth = stage.operands * block_units * (scatters ? 1 : blocks)};
    // Warps that divide the sums all read the same operands, and those that divide k each leave a
    // partial sum. The cost is in cycles, roughly.
    for (int splits = 1, least = 1 << 30; splits <= kMmaWarps; splits *= 2) {
      const int down = (gemm.sums / 16 * splits + kMmaWarps - 1) / kMmaWarps;
      const int across = gemm.depth / 16 / splits;
      const int cost = (16 * down * (parts > 1 ? 6 : 1) + 8 * parts) * across +
                       (scatters ? 24 : 3) * splits * gemm.sums / 16;
      if (across * splits * 16 != gemm.depth || cost >= least) continue;
      least = cost;
      gemm.splits = splits, gemm.down = down, gemm.across = across;
    }
    gemm.terms = gemm.splits * (scatters ? blocks : 1);
    gemm.sums_pitch = 4 * stage.sums * block_units + 16;
    const int operand_bytes = parts * kMmaWarps * OperandPitch(gemm.depth);
    const int sums_bytes = gemm.terms * kMmaWarps * gemm.sums_pitch;
    gemm.received_bytes =
        kMmaWarps * (scatters ? 4 * gemm.splits * gemm.sums : 2 * parts * gemm.depth);
    remote_bytes = Larger(remote_bytes, scatters ? sums_bytes : operand_bytes);
    local_bytes = Larger(local_bytes, scatters ? operand_bytes : sums_bytes);
    if (!scatters) staging_pitch = Larger(staging_pitch, 2 * parts * stage.operands * block_units);
    return gemm;
  }
};

}  // namespace lodflow::recurrent
