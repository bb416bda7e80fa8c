// A warp holds a row in its registers, so each value is read once.
#include <algorithm>

#include "operators/low_precision/half_kernels.h"
#include "platform/cuda/half_run.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kWarpColumns = Run::kSize * Team::kSize;

// This thread's part of a row.
template <int kRuns>
struct Row {
  // Calls `visit(number of the run, its column)`.
  template <class Visit>
  __device__ void ForEachRun(const Visit& visit) const {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const int column = r * kWarpColumns + team.lane * Run::kSize;
      if (column < width) visit(r, column);
    }
  }
  // Of `term(number of the run, place in it)`.
  template <class Term>
  __device__ float Mean(const Term& term) const {
    float sum = 0;
    ForEachRun([&](int r, int) {
      for (int j = 0; j < Run::kSize; ++j) sum += term(r, j);
    });
    return team.Sum(sum) / width;
  }
  // Returns the factor that gives the deviations a variance of 1.
  __device__ float Standardize(float epsilon) {
    const float mean = Mean([&](int r, int j) { return x[r][j]; });
    const float factor = rsqrtf(epsilon + Mean([&](int r, int j) {
                                  x[r][j] -= mean;
                                  return x[r][j] * x[r][j];
                                }));
    ForEachRun([&](int r, int) {
      for (float& value : x[r].values) value *= factor;
    });
    return factor;
  }

  int width;
  Team team = {static_cast<int>(threadIdx.x % Team::kSize)};
  Run x[kRuns];
};

__device__ Run Gains(const ResidualNorm& n, int column) {
  return n.gain != nullptr ? Run::Load(n.gain + column) : Run{1, 1, 1, 1};
}

// `kept` has a byte for each value.
__device__ void Drop(const ResidualNorm& n, unsigned kept, Run& run) {
  const auto factor = 1 / static_cast<float>(1 - n.dropout_prob);
  for (int j = 0; j < Run::kSize; ++j) run[j] = (kept >> 8 * j & 1) != 0 ? run[j] * factor : 0;
}

__device__ unsigned DrawMask(const ResidualNorm& n, int64_t at) {
  const auto threshold = static_cast<uint64_t>(n.dropout_prob * 0x1p63);
  unsigned kept = 0;
  for (int j = 0; j < Run::kSize; ++j) kept |= (n.random.Bits(at + j) / 2 >= threshold) << 8 * j;
  if (n.mask != nullptr) *reinterpret_cast<unsigned*>(n.mask + at) = kept;
  return kept;
}

template <int kRuns>
__global__ void __launch_bounds__(kWarps* Team::kSize) NormKernel(ResidualNorm n) {
  AwaitPrevious();
  const int64_t first = (int64_t{blockIdx.x} * kWarps + threadIdx.x / Team::kSize) * n.width;
  if (first >= n.rows * n.width) return;
  Row<kRuns> row = {n.width};
  Run branch[kRuns] = {};
  row.ForEachRun([&](int r, int column) {
    row.x[r] = Run::Load(n.x + first + column);
    if (n.branch != nullptr) branch[r] = Run::Load(n.type, n.branch, first + column);
  });
  row.ForEachRun([&](int r, int column) {
    if (n.dropout_prob > 0) Drop(n, DrawMask(n, first + column), branch[r]);
    row.x[r] += branch[r];
    if (n.sum != nullptr) row.x[r].Store(n.sum + first + column);
  });
  row.Standardize(n.epsilon);
  row.ForEachRun([&](int r, int column) {
    const Run gains = Gains(n, column);
    Run y = n.offset != nullptr ? Run::Load(n.offset + column) : Run{};
    for (int j = 0; j < Run::kSize; ++j) y[j] += row.x[r][j] * gains[j];
    if (n.y != nullptr) y.Store(n.y + first + column);
    if (n.half_y != nullptr) y.Store(n.type, n.half_y, first + column);
  });
}

struct NormJob {
  ResidualNorm n;
  NormGradients d;
};

// The formula is that of layer_norm_grad. Each block has its own row of `gain_and_offset`.
template <int kRuns>
__global__ void __launch_bounds__(kWarps* Team::kSize) NormGradientKernel(NormJob job) {
  const ResidualNorm& n = job.n;
  const NormGradients& d = job.d;
  const int warp = threadIdx.x / Team::kSize;
  AwaitPrevious();
  Row<kRuns> row = {n.width};
  Run dgain[kRuns] = {}, doffset[kRuns] = {};
  for (int64_t i = blockIdx.x * kWarps + warp; i < n.rows; i += gridDim.x * kWarps) {
    const int64_t first = i * n.width;
    Run dy[kRuns] = {};
    row.ForEachRun([&](int r, int column) {
      row.x[r] = Run::Load(n.x + first + column);
      if (d.y != nullptr) dy[r] = Run::Load(d.y + first + column);
      if (d.half_y != nullptr) dy[r] += Run::Load(DataType::kBFloat16, d.half_y, first + column);
    });
    const float factor = row.Standardize(n.epsilon);
    row.ForEachRun([&](int r, int column) {
      const Run gains = Gains(n, column);
      doffset[r] += dy[r];
      for (int j = 0; j < Run::kSize; ++j) {
        dgain[r][j] += dy[r][j] * row.x[r][j];
        dy[r][j] *= gains[j];
      }
    });
    const float shift = row.Mean([&](int r, int j) { return dy[r][j]; });
    const float tilt = row.Mean([&](int r, int j) { return dy[r][j] * row.x[r][j]; });
    row.ForEachRun([&](int r, int column) {
      const int64_t at = first + column;
      Run dx = d.sum != nullptr ? Run::Load(d.sum + at) : Run{};
      for (int j = 0; j < Run::kSize; ++j)
        dx[j] += (dy[r][j] - shift - tilt * row.x[r][j]) * factor;
      if (d.x != nullptr) dx.Store(d.x + at);
      if (d.branch == nullptr) return;
      if (n.dropout_prob > 0) Drop(n, *reinterpret_cast<const unsigned*>(n.mask + at), dx);
      dx.Store(DataType::kBFloat16, d.branch, at);
    });
  }
  if (d.gain_and_offset == nullptr) return;
  __shared__ Run sums[kWarps][2 * kRuns * Team::kSize];
  row.ForEachRun([&](int r, int column) {
    sums[warp][column / Run::kSize] = dgain[r];
    sums[warp][(n.width + column) / Run::kSize] = doffset[r];
  });
  __syncthreads();
  for (int i = threadIdx.x; i * Run::kSize < 2 * n.width; i += blockDim.x) {
    Run total = {};
    for (const auto& each : sums) total += each[i];
    total.Store(d.gain_and_offset + blockIdx.x * 2 * n.width + i * Run::kSize);
  }
}

template <class Kernel>
Kernel ForWidth(int width, Kernel three, Kernel six, Kernel eight) {
  return width <= 3 * kWarpColumns ? three : width <= 6 * kWarpColumns ? six : eight;
}

}  // namespace

void Apply(KernelChain& chain, const ResidualNorm& norm) {
  chain.Launch(ForWidth(norm.width, NormKernel<3>, NormKernel<6>, NormKernel<8>),
               (norm.rows + kWarps - 1) / kWarps, kWarps * Team::kSize, norm);
}

void Differentiate(KernelChain& chain, const ResidualNorm& norm, const NormGradients& d) {
  const AxisSplit by_block = {1, std::clamp<int64_t>(norm.rows / kWarps, 1, 512), 2 * norm.width};
  const Buffer partial_sums =
      chain.device().allocator().Allocate(by_block.count * by_block.inner * sizeof(float));
  NormJob job = {norm, d};
  if (d.gain_and_offset != nullptr) job.d.gain_and_offset = partial_sums.data<float>();
  chain.Launch(
      ForWidth(norm.width, NormGradientKernel<3>, NormGradientKernel<6>, NormGradientKernel<8>),
      by_block.count, kWarps * Team::kSize, job);
  if (d.gain_and_offset != nullptr)
    chain.device().SumAxis(DataType::kFloat32, partial_sums.data(), by_block, 1, d.gain_and_offset);
}

}  // namespace lodflow::cuda
