// Ampere's instructions that move tiles into shared memory and out of it.
#pragma once

namespace lodflow::cuda {

/// Starts to fill 16 bytes: the first `bytes` with a copy, and the rest with zeros.
__device__ inline void CopyAsync(void* to, const void* from, int bytes = 16) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes)
               : "memory");
}

/// Makes a group of the copies that this thread has started since the last one.
__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but the latest groups of the whole block.
template <int kLatest>
__device__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLatest) : "memory");
  __syncthreads();
}

/// A tile of 16-bit numbers. The padding keeps the rows of a square of 8 × 8 in different banks.
template <int kRows, int kColumns>
struct alignas(16) SharedTile {
  static constexpr int kRuns = kColumns / 8;

  /// Starts to copy so many rows and columns, of which the latter are a multiple of 8. The others
  /// become zeros.
  template <int kThreads>
  __device__ void Fetch(const uint16_t* from, int64_t pitch, int rows, int columns = kColumns) {
#pragma unroll
    for (int first = 0; first < kRows * kRuns; first += kThreads) {
      const unsigned i = first + threadIdx.x;
      const int row = i / kRuns, column = i % kRuns * 8;
      const bool valid = row < rows && column < columns;
      if (first + kThreads <= kRows * kRuns || row < kRows)
        CopyAsync(&values[row][column], valid ? from + row * pitch + column : from, valid ? 16 : 0);
    }
  }

  // A warp's fragments of the square of 16 × 16 that starts at `row` and `column`.

  /// As the left operand of a MultiplyAdd.
  __device__ uint4 Left(int row, int column) const {
    return Load<false>(row + Lane() % 16, column + Lane() / 16 * 8);
  }
  /// As two right operands, one for each 8 columns.
  __device__ uint4 Right(int row, int column) const {
    return Load<true>(row + Lane() % 16, column + Lane() / 16 * 8);
  }
  /// The same for its transpose.
  __device__ uint4 RightTransposed(int row, int column) const {
    return Load<false>(row + Lane() % 8 + Lane() / 16 * 8, column + Lane() / 8 % 2 * 8);
  }

  uint16_t values[kRows][kColumns + 8];

 private:
  __device__ static int Lane() { return threadIdx.x % 32; }

  // Four squares of 8 × 8, whose rows the lanes name.
  template <bool kTransposed>
  __device__ uint4 Load(int row, int column) const {
    const unsigned address = __cvta_generic_to_shared(&values[row][column]);
    uint4 f;
#define LODFLOW_LOAD_MATRIX(form)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w)                               \
               : "r"(address))
    if constexpr (kTransposed) {
      LODFLOW_LOAD_MATRIX(".trans");
    } else {
      LODFLOW_LOAD_MATRIX("");
    }
#undef LODFLOW_LOAD_MATRIX
    return f;
  }
};

}  // namespace lodflow::cuda
