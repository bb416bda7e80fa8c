// A grouped split-K GEMM for small float32 matrices, and the epilogue that follows cuBLAS's GEMMs.
#include "platform/cuda/grouped_gemm.h"
#include "platform/cuda/last_block.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

// With `keep`, the sum is added to what c holds.
template <class T>
__device__ void Epilogue(const Product& p, int64_t batch, int64_t row, int64_t column,
                         Accumulator<T> sum, bool keep) {
  T& c = static_cast<T*>(p.c)[batch * p.batch.c + row * p.c_pitch + column];
  if (keep) sum += c;
  if (p.bias != nullptr) sum += static_cast<const T*>(p.bias)[column];
  c = Convert<T>(Activate(p.activation, sum));
}

template <class T>
__global__ void EpilogueKernel(const __grid_constant__ Product p, const Accumulator<T>* sums) {
  const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (column >= p.n) return;
  for (int64_t batch = blockIdx.z; batch < p.batch.count; batch += gridDim.z) {
    for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < p.m;
         row += gridDim.y * blockDim.y) {
      if constexpr (std::is_same_v<T, Accumulator<T>>) {
        Epilogue<T>(p, batch, row, column, 0, p.k > 0 || p.accumulate);
      } else {
        const auto sum = p.k > 0 ? sums[(batch * p.m + row) * p.n + column] : 0;
        Epilogue<T>(p, batch, row, column, sum, p.accumulate);
      }
    }
  }
}

constexpr int kWarps = kBlockThreads / Team::kSize;

// A block has a square tile of c, and takes k in chunks.
constexpr int kTile = Team::kSize;
constexpr int kChunk = 128;
constexpr int kPitch = kTile + 4;
constexpr int kEach = kTile / kWarps;  // The rows of the tile that a thread finishes.

// A thread's values of a chunk of one operand, which are kWarps apart in k. The lanes run along
// memory, and reach different banks either way.
class Fetched {
 public:
  __device__ Fetched(const void* matrix, int64_t pitch, bool k_is_row, int first, int size, int k,
                     int depth) {
    const int lane = threadIdx.x % Team::kSize;
    const int warp = threadIdx.x / Team::kSize;
    const int across = k_is_row ? lane : warp * kEach + lane / kWarps;
    const int down = k_is_row ? warp : lane % kWarps;
    place_ = down * kPitch + across;
    const int64_t step = k_is_row ? pitch : 1;
    const int64_t offset = (first + across) * (k_is_row ? 1 : pitch) + (k + down) * step;
    const int left = first + across < size ? depth - down : 0;
#pragma unroll
    for (int i = 0; i < kChunk / kWarps; ++i) {
      values_[i] = i * kWarps < left ? 1 : 0;
      if (i * kWarps < left && matrix != nullptr) {
        values_[i] = __ldg(static_cast<const float*>(matrix) + offset + i * kWarps * step);
      }
    }
  }

  __device__ void Store(float* chunk) const {
#pragma unroll
    for (int i = 0; i < kChunk / kWarps; ++i) chunk[place_ + i * kWarps * kPitch] = values_[i];
  }

 private:
  float values_[kChunk / kWarps];
  int place_;
};

// The warps divide k, and a lane has 4 × 8 of the tile. Then they meet in `memory`.
__device__ __forceinline__ void MultiplyTile(const Task& p, int top, int left, int k, int end,
                                             float* memory, float (&totals)[kEach]) {
  const int lane = threadIdx.x % Team::kSize;
  const int warp = threadIdx.x / Team::kSize;
  const int row = lane / 4 * 4;
  const int column = lane % 4 * 4;
  const auto vec4 = [&](int line, int first) -> float4& {
    return *reinterpret_cast<float4*>(memory + line * kPitch + first);
  };
  float4 sums[4][2] = {};
  for (; k < end; k += kChunk) {
    const Fetched a(p.a, p.a_pitch, p.transpose_a, top, p.m, k, end - k);
    const Fetched b(p.b, p.b_pitch, !p.transpose_b, left, p.n, k, end - k);
    a.Store(memory);
    b.Store(memory + kChunk * kPitch);
    __syncthreads();
#pragma unroll 4
    for (int i = warp; i < min(kChunk, end - k); i += kWarps) {
      const float4 x = vec4(i, row);
      const float xs[] = {x.x, x.y, x.z, x.w};
      for (int side = 0; side < 2; ++side) {
        const float4 y = vec4(kChunk + i, side * 16 + column);
        for (int r = 0; r < 4; ++r) {
          float4& s = sums[r][side];
          s = {s.x + xs[r] * y.x, s.y + xs[r] * y.y, s.z + xs[r] * y.z, s.w + xs[r] * y.w};
        }
      }
    }
    __syncthreads();
  }
  for (int i = 0; i < 8; ++i)
    vec4(warp * kTile + row + i / 2, i % 2 * 16 + column) = sums[i / 2][i % 2];
  __syncthreads();
  for (int r = 0; r < kEach; ++r) {
    totals[r] = 0;
    for (int w = 0; w < kWarps; ++w)
      totals[r] += memory[(w * kTile + r * kWarps + warp) * kPitch + lane];
  }
}

__global__ void __launch_bounds__(kBlockThreads, 3)
    SmallKernel(const __grid_constant__ Tasks tasks) {
  __shared__ alignas(16) float memory[2 * kChunk * kPitch];
  const Task& p = tasks.Of(blockIdx.x);
  const auto [tile, split, first_k, end_k, top, left] = Assignment(p, kTile, blockIdx.x);
  float sums[kEach];
  MultiplyTile(p, top, left, first_k, end_k, memory, sums);
  if (p.splits > 1) {
    float4* partial =
        reinterpret_cast<float4*>(p.partial) + tile * p.splits * kBlockThreads + threadIdx.x;
    partial[split * kBlockThreads] = {sums[0], sums[1], sums[2], sums[3]};
    if (!IsLastBlock(p.counters + tile, p.splits)) return;
    for (float& sum : sums) sum = 0;
#pragma unroll 8
    for (int i = 0; i < p.splits; ++i) {
      const float4 v = __ldcg(partial + i * kBlockThreads);
      sums[0] += v.x, sums[1] += v.y, sums[2] += v.z, sums[3] += v.w;
    }
  }
  const int column = left + threadIdx.x % Team::kSize;
  for (int r = 0; r < kEach; ++r) {
    const int row = top + r * kWarps + threadIdx.x / Team::kSize;
    if (row < p.m && column < p.n) Epilogue<float>(p, 0, row, column, sums[r], p.accumulate);
  }
}

}  // namespace

bool IsSmall(const Product& p, bool may_round) {
  const int64_t limit = may_round ? 1 << 13 : 1 << 17;
  return p.type == DataType::kFloat32 && p.batch.count == 1 &&
         TilesOf(p, kTile) <= limit / std::max<int64_t>(p.k, kChunk / 2);
}

void MultiplySmall(DeviceContext& device, std::span<const Product> gemms) {
  Buffer partial;
  const Tasks tasks = CutIntoTasks(device, gemms, {kTile}, partial);
  SmallKernel<<<tasks.blocks, kBlockThreads, 0, StreamOf(device)>>>(tasks);
  CheckLaunch();
}

void RunEpilogue(DeviceContext& device, const Product& gemm, const void* sums) {
  constexpr int64_t kMaxBlocks = 65535;
  const dim3 grid((gemm.n - 1) / Team::kSize + 1, std::min((gemm.m - 1) / kWarps + 1, kMaxBlocks),
                  std::min(gemm.batch.count, kMaxBlocks));
  VisitAmong<LODFLOW_FLOAT_TYPES>(gemm.type, [&]<class T>(T) {
    EpilogueKernel<T><<<grid, dim3(Team::kSize, kWarps), 0, StreamOf(device)>>>(
        gemm, static_cast<const Accumulator<T>*>(sums));
  });
  CheckLaunch();
}

}  // namespace lodflow::cuda
