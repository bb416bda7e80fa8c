// The parts of a product that cuBLAS does not do.
#include "platform/cuda/primitives.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

template <class T>
__device__ void Finish(const Product& p, int64_t batch, int64_t row, int64_t column, T sum,
                       bool keep) {
  T& c = static_cast<T*>(p.c)[batch * p.batch.c + row * p.c_pitch + column];
  if (keep) sum += c;
  if (p.bias != nullptr) sum += static_cast<const T*>(p.bias)[column];
  c = Activate(p.activation, sum);
}

template <class T>
__global__ void FinishKernel(const __grid_constant__ Product p) {
  const int64_t column = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (column >= p.n) return;
  for (int64_t batch = blockIdx.z; batch < p.batch.count; batch += gridDim.z) {
    for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < p.m;
         row += gridDim.y * blockDim.y) {
      Finish(p, batch, row, column, T(0), p.k > 0 || p.accumulate);
    }
  }
}

constexpr int kWarps = kBlockThreads / Team::kSize;

constexpr int kMostDepth = kBlockThreads;

// A block has 32 columns of kWarps rows. Its warps share out k, and then each finishes a row. All
// loads are made at the start, so the kernel waits for memory only once.
__global__ void __launch_bounds__(kBlockThreads) SmallKernel(const __grid_constant__ Product p) {
  __shared__ alignas(16) float a[kMostDepth][kWarps];
  __shared__ float partial[kWarps][kWarps][Team::kSize];
  const int lane = threadIdx.x % Team::kSize;
  const int warp = threadIdx.x / Team::kSize;
  const int first = blockIdx.y * kWarps;
  const int column = blockIdx.x * Team::kSize + lane;
  const int depth = p.k;

  float b[kMostDepth / kWarps];
  const float* from = static_cast<const float*>(p.b) + warp * p.b_pitch + column;
#pragma unroll
  for (int i = 0; i < kMostDepth / kWarps; ++i, from += kWarps * p.b_pitch) {
    b[i] = i * kWarps + warp < depth && column < p.n ? __ldg(from) : 0;
  }
  const int64_t row_step = p.transpose_a ? 1 : p.a_pitch;
  from = static_cast<const float*>(p.a) + first * row_step +
         threadIdx.x * (p.transpose_a ? p.a_pitch : 1);
#pragma unroll
  for (int r = 0; r < kWarps; ++r, from += row_step) {
    a[threadIdx.x][r] = threadIdx.x < depth && first + r < p.m ? __ldg(from) : 0;
  }
  __syncthreads();

  float sums[kWarps] = {};
#pragma unroll
  for (int i = 0; i < kMostDepth / kWarps; ++i) {
    if (i * kWarps >= depth) break;
    for (int r = 0; r < kWarps; ++r) sums[r] += a[i * kWarps + warp][r] * b[i];
  }
  for (int r = 0; r < kWarps; ++r) partial[r][warp][lane] = sums[r];
  __syncthreads();
  float sum = 0;
  for (int w = 0; w < kWarps; ++w) sum += partial[warp][w][lane];
  if (first + warp < p.m && column < p.n) Finish(p, 0, first + warp, column, sum, p.accumulate);
}

}  // namespace

bool MultiplyIfSmall(DeviceContext& device, const Product& p) {
  constexpr int64_t kMostProducts = 1 << 23;
  constexpr int64_t kMostRows = 1 << 16;
  const int64_t across = (p.n + Team::kSize - 1) / Team::kSize;
  const int64_t down = (p.m + kWarps - 1) / kWarps;
  if (p.type != DataType::kFloat32 || p.batch.count != 1 || p.transpose_b || p.k > kMostDepth ||
      p.m > kMostRows ||
      across * down * kBlockThreads * std::max<int64_t>(p.k, kWarps) > kMostProducts) {
    return false;
  }
  SmallKernel<<<dim3(across, down), kBlockThreads, 0, StreamOf(device)>>>(p);
  CheckLaunch();
  return true;
}

void FinishProduct(DeviceContext& device, const Product& product) {
  constexpr int64_t kMostBlocks = 65535;
  const dim3 grid((product.n - 1) / Team::kSize + 1,
                  std::min((product.m - 1) / kWarps + 1, kMostBlocks),
                  std::min(product.batch.count, kMostBlocks));
  VisitAmong<float, double>(product.type, [&]<class T>(T) {
    FinishKernel<T><<<grid, dim3(Team::kSize, kWarps), 0, StreamOf(device)>>>(product);
  });
  CheckLaunch();
}

}  // namespace lodflow::cuda
