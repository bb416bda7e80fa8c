// A grouped GEMM on tensor cores, for matrices that the GPU multiplies in less time than the host
// takes to call cuBLAS. A block of four warps has a tile of 64 × 64, and each warp a quarter of it.
#include "platform/cuda/grouped_gemm.h"
#include "platform/cuda/last_block.h"
#include "platform/cuda/mma_tile.h"
#include "platform/cuda/shared_memory.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = 128;

#if __CUDA_ARCH__ >= 800

using Mma = MmaTile<Tf32>;
constexpr int kDepth = Mma::kDepth;  // The values of k in a chunk.
constexpr int kStages = 4;  // The chunks in shared memory, of which three are on their way.
constexpr int kChunkFloats = kSide * (kDepth + 4);
constexpr int kSumsPitch = kSide + 8;

// One operand, with a *line* for each row of a or column of b. A chunk of it lies in shared memory
// as it does in the matrix, with a pitch at which a fragment's 8 lines × 4 k take all 32 banks.
template <bool kKIsRow>
class TileOperand {
 public:
  __device__ TileOperand(const void* matrix, int64_t pitch, int first_line, int lines, int first_k)
      : pitch_(pitch), lines_(lines - first_line) {
    const int64_t top = (kKIsRow ? first_k : first_line) + Row();
    next_ = static_cast<const float*>(matrix) + top * pitch + (kKIsRow ? first_line : first_k) +
            Column();
  }

  // Starts to copy this thread's two vec4s of the next chunk, with zeros beyond the matrix.
  __device__ __forceinline__ void Fetch(float* chunk, int k_left) {
    const int rows = kKIsRow ? k_left : lines_;
    const int bytes = 4 * min(max((kKIsRow ? lines_ : k_left) - Column(), 0), 4);
#pragma unroll
    for (int down = 0; down < kRows; down += kRows / 2) {
      CopyAsync(chunk + (Row() + down) * kPitch + Column(), next_ + down * pitch_,
                Row() + down < rows ? bytes : 0);
    }
    next_ += kKIsRow ? kDepth * pitch_ : kDepth;
  }

  __device__ static Tf32 At(const float* chunk, int line, int k) {
    return Tf32::Quickly(chunk[kKIsRow ? k * kPitch + line : line * kPitch + k]);
  }

 private:
  static constexpr int kRows = kKIsRow ? kDepth : kSide;
  static constexpr int kColumns = kKIsRow ? kSide : kDepth;
  static constexpr int kPitch = kColumns + (kKIsRow ? 8 : 4);
  static_assert(kRows * kPitch <= kChunkFloats && kRows * kColumns == 8 * kThreads);

  __device__ static int Row() { return threadIdx.x / (kColumns / 4); }
  __device__ static int Column() { return threadIdx.x % (kColumns / 4) * 4; }

  const float* next_;
  int64_t pitch_;
  int lines_;
};

struct WarpTile {
  static constexpr int kDown = kSide / 2 / Mma::kRows;
  static constexpr int kAcross = kSide / 2 / Mma::kColumns;
  using Stages = float[kStages][2][kChunkFloats];

  template <class A, class B>
  __device__ __forceinline__ void Multiply(const Task& p, const Assignment& own, Stages& stages) {
    A a(p.a, p.a_pitch, own.top, p.m, own.first_k);
    B b(p.b, p.b_pitch, own.left, p.n, own.first_k);
    const int depth = own.end_k - own.first_k;
    const auto fetch = [&](int chunk) {
      if (chunk * kDepth < depth) {
        a.Fetch(stages[chunk % kStages][0], depth - chunk * kDepth);
        b.Fetch(stages[chunk % kStages][1], depth - chunk * kDepth);
      }
      CommitCopies();
    };
    for (int chunk = 0; chunk < kStages - 1; ++chunk) fetch(chunk);
    for (int chunk = 0; chunk * kDepth < depth; ++chunk) {
      AwaitCopies<kStages -
                  2>();  // This chunk has arrived, and all warps are done with the one before.
      fetch(chunk + kStages - 1);
      MultiplyAdd<A, B>(stages[chunk % kStages][0], stages[chunk % kStages][1]);
    }
  }

  // A lane takes every fourth k, which is as good as four neighbours if both operands agree.
  template <class A, class B>
  __device__ __forceinline__ void MultiplyAdd(const float* a, const float* b) {
    Mma::Left left[kDown];
#pragma unroll
    for (int n = 0; n < kDown * 8; ++n) {
      const int i = n / 8, v = n % 8;
      left[i].values[v] =
          A::At(a, top + i * Mma::kRows + lane / 4 + v % 2 * 8, lane % 4 + v / 2 * 4);
    }
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const int column = first + j * Mma::kColumns + Mma::Right::Column(lane);
      Mma::Right right;
#pragma unroll
      for (int v = 0; v < 4; ++v) right.values[v] = B::At(b, column, lane % 4 + v * 4);
#pragma unroll
      for (int i = 0; i < kDown; ++i) Mma::MultiplyAdd(left[i], right, sums[i][j], sums[i][j]);
    }
  }

  __device__ __forceinline__ void Store(float (&tile)[kSide][kSumsPitch]) const {
#pragma unroll
    for (int n = 0; n < kDown * kAcross * 4; ++n) {
      const int i = n / 4 / kAcross, j = n / 4 % kAcross, v = n % 4;
      tile[top + i * Mma::kRows + Mma::Sums::Row(lane, v)]
          [first + j * Mma::kColumns + Mma::Sums::Column(lane, v)] = sums[i][j].values[v];
    }
  }

  const int lane = threadIdx.x % Team::kSize;
  const int top = threadIdx.x / Team::kSize / 2 * (kSide / 2);
  const int first = threadIdx.x / Team::kSize % 2 * (kSide / 2);
  Mma::Sums sums[kDown][kAcross] = {};
};

#endif

__global__ void __launch_bounds__(kThreads, 4) Tf32Kernel(const __grid_constant__ Tasks tasks) {
#if __CUDA_ARCH__ >= 800
  __shared__ union alignas(16) {
    WarpTile::Stages stages;
    float sums[kSide][kSumsPitch];
  } memory;
  const Task& p = tasks.Of(blockIdx.x);
  const Assignment own(p, kSide, blockIdx.x);
  using KDown = TileOperand<true>;
  using KAcross = TileOperand<false>;
  WarpTile warp;
  if (p.transpose_a) {
    p.transpose_b ? warp.Multiply<KDown, KAcross>(p, own, memory.stages)
                  : warp.Multiply<KDown, KDown>(p, own, memory.stages);
  } else {
    p.transpose_b ? warp.Multiply<KAcross, KAcross>(p, own, memory.stages)
                  : warp.Multiply<KAcross, KDown>(p, own, memory.stages);
  }
  __syncthreads();
  warp.Store(memory.sums);
  __syncthreads();

  // From here on, a thread has one column and every second row.
  constexpr int kRows = kSide * kSide / kThreads;
  const int column = threadIdx.x % kSide;
  const int first_row = threadIdx.x / kSide;
  const auto row_of = [&](int r) { return first_row + r * (kThreads / kSide); };
  float sums[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) sums[r] = memory.sums[row_of(r)][column];
  if (p.splits > 1) {
    float* partial = p.partial + int64_t{own.tile} * p.splits * kSide * kSide + threadIdx.x;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      partial[(own.split * kRows + r) * kThreads] = sums[r];
      sums[r] = 0;
    }
    if (!IsLastBlock(p.counters + own.tile, p.splits)) return;
    for (int split = 0; split < p.splits; ++split) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) sums[r] += __ldcg(partial + (split * kRows + r) * kThreads);
    }
  }
  if (own.left + column >= p.n) return;
  float* c = static_cast<float*>(p.c) + own.top * p.c_pitch + own.left + column;
  const float bias = p.bias != nullptr ? static_cast<const float*>(p.bias)[own.left + column] : 0;
  const int rows = static_cast<int>(p.m) - own.top;
  // All loads of c come before the first store, so that none waits for another.
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (p.accumulate && row_of(r) < rows) sums[r] += c[row_of(r) * p.c_pitch];
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (row_of(r) < rows) c[row_of(r) * p.c_pitch] = Activate(p.activation, sums[r] + bias);
  }
#endif
}

}  // namespace

bool SuitsTf32Group(const Product& p, bool shares_launch) {
  const int64_t limit = shares_launch ? 1 << 17 : 1 << 15;
  const auto has_vec4s = [](const void* matrix, int64_t pitch) {
    return reinterpret_cast<uintptr_t>(matrix) % 16 == 0 && pitch % 4 == 0;
  };
  return p.batch.count == 1 && p.k > 0 && p.k <= 1 << 13 && has_vec4s(p.a, p.a_pitch) &&
         has_vec4s(p.b, p.b_pitch) && TilesOf(p, kSide) <= limit / std::max<int64_t>(p.k, 128);
}

void MultiplyTf32Group(DeviceContext& device, std::span<const Product> gemms) {
  Buffer partial;
  const Tasks tasks = CutIntoTasks(device, gemms, {kSide}, partial);
  Tf32Kernel<<<tasks.blocks, kThreads, 0, StreamOf(device)>>>(tasks);
  CheckLaunch();
}

}  // namespace lodflow::cuda
