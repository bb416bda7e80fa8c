// A warp holds a row in its registers, so each value is read once.
#include "operators/low_precision/half_kernels.h"
#include "platform/cuda/mma_16bit.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

constexpr int kRowsPerBlock = 4;
constexpr int kRun = 4;
constexpr int kWarpColumns = kRun * Team::kSize;

struct alignas(16) Run {
  float values[kRun];
};

// A row of a view need not be aligned.
__device__ inline Run Load(const float* from) {
  if (reinterpret_cast<uintptr_t>(from) % sizeof(Run) == 0)
    return *reinterpret_cast<const Run*>(from);
  return {from[0], from[1], from[2], from[3]};
}

template <class Half, int kRuns>
__global__ void __launch_bounds__(kRowsPerBlock* Team::kSize) NormKernel(ResidualNorm n) {
#if __CUDA_ARCH__ >= 800
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.x / Team::kSize;
  if (row >= n.rows) return;
  const Team team = {static_cast<int>(threadIdx.x % Team::kSize)};
  const auto for_each_run = [&](const auto& visit) {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const int column = r * kWarpColumns + team.lane * kRun;
      if (column < n.width) visit(r, column, row * n.width + column);
    }
  };
  Run x[kRuns];
  ushort4 branch[kRuns] = {};
  for_each_run([&](int r, int, int64_t at) {
    x[r] = Load(n.x + at);
    if (n.branch != nullptr) branch[r] = *reinterpret_cast<const ushort4*>(n.branch + at);
  });
  float total = 0;
  for_each_run([&](int r, int, int64_t at) {
    const unsigned short bits[] = {branch[r].x, branch[r].y, branch[r].z, branch[r].w};
    for (int j = 0; j < kRun; ++j) total += x[r].values[j] += Half::Widen(bits[j]);
    if (n.sum != nullptr) *reinterpret_cast<Run*>(n.sum + at) = x[r];
  });
  const float mean = team.Sum(total) / n.width;
  float squares = 0;
  for_each_run([&](int r, int, int64_t) {
    for (float& value : x[r].values) {
      value -= mean;
      squares += value * value;
    }
  });
  const float factor = rsqrtf(team.Sum(squares) / n.width + n.epsilon);
  for_each_run([&](int r, int column, int64_t at) {
    const Run gain = n.gain != nullptr ? Load(n.gain + column) : Run{1, 1, 1, 1};
    const Run offset = n.offset != nullptr ? Load(n.offset + column) : Run{};
    float* y = x[r].values;
    for (int j = 0; j < kRun; ++j) y[j] = y[j] * factor * gain.values[j] + offset.values[j];
    if (n.y != nullptr) *reinterpret_cast<Run*>(n.y + at) = x[r];
    uint2 words;
    Half::Pack(y[0], y[1], &words.x);
    Half::Pack(y[2], y[3], &words.y);
    if (n.half_y != nullptr) *reinterpret_cast<uint2*>(n.half_y + at) = words;
  });
#endif
}

template <class Half>
auto KernelFor(int width) {
  return width <= 3 * kWarpColumns   ? NormKernel<Half, 3>
         : width <= 6 * kWarpColumns ? NormKernel<Half, 6>
                                     : NormKernel<Half, 8>;
}

}  // namespace

void Normalize(DeviceContext& device, const ResidualNorm& norm) {
  if (norm.rows == 0) return;
  const auto kernel = norm.type == DataType::kFloat16 ? KernelFor<Float16>(norm.width)
                                                      : KernelFor<BFloat16>(norm.width);
  const auto blocks = static_cast<unsigned>((norm.rows + kRowsPerBlock - 1) / kRowsPerBlock);
  kernel<<<blocks, kRowsPerBlock * Team::kSize, 0, StreamOf(device)>>>(norm);
  CheckLaunch();
}

}  // namespace lodflow::cuda
