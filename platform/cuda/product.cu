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
void FinishAll(DeviceContext& device, const Product& product) {
  const Product p = product;
  ForEachStrip(
      device, p.batch.count * p.m, p.n, 1, LODFLOW_LAMBDA(int64_t row, int64_t column, int) {
        Finish(p, row / p.m, row % p.m, column, T(0), p.k > 0 || p.accumulate);
      });
}

constexpr int kWarps = kBlockThreads / Team::kSize;

// A block has 32 columns of kWarps rows. Its warps share out k, and then each finishes a row.
__global__ void __launch_bounds__(kBlockThreads) SmallKernel(const __grid_constant__ Product p) {
  __shared__ float partial[kWarps][kWarps][Team::kSize];
  const int lane = threadIdx.x % Team::kSize;
  const int warp = threadIdx.x / Team::kSize;
  const int first = blockIdx.y * kWarps;
  const int column = blockIdx.x * Team::kSize + lane;
  const float* b = static_cast<const float*>(p.b) + min(column, static_cast<int>(p.n) - 1);
  const float* a[kWarps];
  for (int r = 0; r < kWarps; ++r) {
    const int row = min(first + r, static_cast<int>(p.m) - 1);
    a[r] = static_cast<const float*>(p.a) + row * (p.transpose_a ? 1 : p.a_pitch);
  }
  const int64_t a_step = p.transpose_a ? p.a_pitch : 1;
  float sums[kWarps] = {};
#pragma unroll 8
  for (int k = warp; k < p.k; k += kWarps) {
    const float factor = __ldg(b + k * p.b_pitch);
    for (int r = 0; r < kWarps; ++r) sums[r] += __ldg(a[r] + k * a_step) * factor;
  }
  for (int r = 0; r < kWarps; ++r) partial[r][warp][lane] = sums[r];
  __syncthreads();
  float sum = 0;
  for (int w = 0; w < kWarps; ++w) sum += partial[warp][w][lane];
  if (first + warp < p.m && column < p.n) Finish(p, 0, first + warp, column, sum, p.accumulate);
}

}  // namespace

bool MultiplyIfSmall(DeviceContext& device, const Product& p) {
  constexpr int64_t kMostDepth = 256;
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
  VisitAmong<float, double>(product.type, [&]<class T>(T) { FinishAll<T>(device, product); });
}

}  // namespace lodflow::cuda
