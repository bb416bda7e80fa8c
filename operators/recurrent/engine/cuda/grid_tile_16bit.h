// A block's tile of a matrix in grid_kernel.h, for the operand types of mma_16bit.h. The operands
// are floats in global memory, so the block converts them on their way to shared memory.
#pragma once

#include "operators/recurrent/engine/cuda/warp_matrix.h"

namespace lodflow::recurrent {

#if __CUDA_ARCH__ >= 800

template <int kDepth, class Operand>
class Tile16Bit {
 public:
  static constexpr int kColumns = TileColumns(Operand::kParts);

  /// `read(row, column)` gives a weight. `memory` has SpilledBytes.
  template <class Read>
  __device__ __forceinline__ void Fill(unsigned memory, const Read& read) {
    matrix_.Fill(memory, [&](int row, int column) { return read(row, FirstColumn() + column); });
  }

  /// `operands` has a row for each sequence, `pitch` floats apart, of which `depth` are real. This
  /// calls `write(row, column, sums)` with four neighbouring sums. `staging` has StagingBytes.
  template <class Write>
  __device__ __forceinline__ void Multiply(unsigned staging, const float* operands, int pitch,
                                           int rows, int depth, const Write& write) const {
    const int k = threadIdx.x % kWarp * 2, warp = threadIdx.x / kWarp;
    float values[kWarpRows][2 * kPairs];
    const auto fetch = [&](int first) {
      Repeat<kWarpRows>([&](int r) {
        const float* row = operands + (min(first + r * kStepWarps + warp, rows - 1) * pitch + k);
        Repeat<kPairs>([&](int i) {
          // An odd last value has a zero after it, since the rows of a Workspace are padded.
          const float2 pair =
              64 * i + k < depth ? __ldcg(reinterpret_cast<const float2*>(row + 64 * i)) : float2{};
          values[r][2 * i] = pair.x, values[r][2 * i + 1] = pair.y;
        });
      });
    };
    fetch(0);
    for (int first = 0; first < rows; first += kRows) {
      const unsigned buffer = staging + first / kRows % 2 * Operand::kParts * kPartBytes;
      Repeat<kWarpRows>([&](int r) {
        const unsigned row = buffer + (r * kStepWarps + warp) * kPitch;
        if constexpr (Operand::kNeedsScale) ScaleRow<2 * kPairs>(values[r], row + 2 * kDepth);
        Repeat<kPairs>([&](int i) {
          StorePair<Operand>(row + 2 * (64 * i + k), kPartBytes, values[r][2 * i],
                             values[r][2 * i + 1]);
        });
      });
      if (first + kRows < rows) fetch(first + kRows);
      __syncthreads();
#pragma unroll 1
      for (int r = 0; r < min(kRows, rows - first); r += 8 * kTiles) {
        const unsigned top = buffer + r * kPitch;
        matrix_.template Multiply<kTiles>(top, kPitch, kPartBytes, [&](int row, int sum, float* v) {
          if constexpr (Operand::kNeedsScale) Unscale(v, top + row * kPitch + 2 * kDepth);
          write(first + r + row, FirstColumn() + sum, v);
        });
      }
    }
  }

 private:
  static constexpr int kRows = StagedRows(Operand::kParts);
  static constexpr int kWarpRows = kRows / kStepWarps;
  static constexpr int kTiles = 2;
  static constexpr int kPairs = kDepth / 64;
  static constexpr int kPitch = OperandPitch(kDepth);
  static constexpr int kPartBytes = kRows * kPitch;

  __device__ static int FirstColumn() { return threadIdx.x / kWarp * (kColumns / kStepWarps); }

  WarpMatrix<Operand, kColumns / kStepWarps / 16, kDepth / 16, kDepth / 8> matrix_;
};

#endif

}  // namespace lodflow::recurrent
