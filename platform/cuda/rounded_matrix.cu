#include "platform/cuda/rounded_matrix.h"

#include <algorithm>

#include "platform/cuda/last_block.h"
#include "platform/cuda/mma_16bit.h"
#include "platform/cuda/primitives.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

// A thread takes a run at a time.
constexpr int kRun = RoundedMatrix::kRun;
constexpr int kMaxBlocks = 1024;

// Calls `visit(number, values)` for this thread's runs. A row is padded with zeros to whole runs.
template <class Visit>
__device__ void ForEachRun(const FloatMatrix& matrix, const Visit& visit) {
  const int64_t runs = (matrix.columns + kRun - 1) / kRun;
  const int64_t stride = int64_t{gridDim.x} * kBlockThreads;
  for (int64_t i = blockIdx.x * kBlockThreads + threadIdx.x; i < matrix.rows * runs; i += stride) {
    const int64_t row = i / runs, column = (i - row * runs) * kRun;
    const float* from = static_cast<const float*>(matrix.data) + row * matrix.pitch + column;
    alignas(16) float values[kRun];
    if (column + kRun <= matrix.columns && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
      for (int k = 0; k < kRun / 4; ++k)
        reinterpret_cast<float4*>(values)[k] = reinterpret_cast<const float4*>(from)[k];
    } else {
#pragma unroll
      for (int k = 0; k < kRun; ++k) values[k] = column + k < matrix.columns ? from[k] : 0;
    }
    visit(i, values);
  }
}

// Leaves the inverse of the scale in scales[0], and the scale in scales[1].
__global__ void ScaleKernel(FloatMatrix matrix, unsigned* counters, float* scales) {
  unsigned largest = 0;
  ForEachRun(matrix, [&](int64_t, const float* values) {
    for (int k = 0; k < kRun; ++k) largest = max(largest, Float16Scale::MagnitudeOf(values[k]));
  });
  largest = Team{static_cast<int>(threadIdx.x % Team::kSize)}.Reduce(
      largest, [](unsigned a, unsigned b) { return max(a, b); });
  if (threadIdx.x % Team::kSize == 0) atomicMax(counters + 1, largest);
  if (!IsLastBlock(counters, gridDim.x) || threadIdx.x > 0) return;
  const Float16Scale scale(atomicExch(counters + 1, 0));
  scales[0] = scale.inverse;
  scales[1] = scale.factor;
}

template <class Operand>
__global__ void RoundKernel(FloatMatrix matrix, const float* scales, uint4* to) {
#if __CUDA_ARCH__ >= 800
  const float scale = Operand::kNeedsScale ? scales[1] : 1;
  ForEachRun(matrix, [&](int64_t i, const float* values) {
    unsigned words[kRun / 2];
    for (int k = 0; k < kRun / 2; ++k)
      Operand::Pack(values[2 * k] * scale, values[2 * k + 1] * scale, words + k);
    to[i] = {words[0], words[1], words[2], words[3]};
  });
#endif
}

}  // namespace

void RoundedMatrix::Write(DeviceContext& device, OperandType type) const {
  const auto blocks = static_cast<unsigned>(
      std::min<int64_t>(source.rows * pitch() / kRun / kBlockThreads + 1, kMaxBlocks));
  const bool is_scaled = type == OperandType::kFloat16;
  if (is_scaled)
    ScaleKernel<<<blocks, kBlockThreads, 0, StreamOf(device)>>>(source, CountersOf(device),
                                                                scales());
  const auto kernel = is_scaled ? RoundKernel<Float16> : RoundKernel<BFloat16>;
  kernel<<<blocks, kBlockThreads, 0, StreamOf(device)>>>(source, scales(),
                                                         reinterpret_cast<uint4*>(values));
  CheckLaunch();
}

Buffer GemmFactors(DeviceContext& device, const RoundedMatrix& a, const RoundedMatrix& b) {
  Buffer factors = device.allocator().Allocate(3 * sizeof(float));
  float* to = factors.data<float>();
  const float* left = a.scales();
  const float* right = b.scales();
  ForEach(
      device, 3, LODFLOW_LAMBDA(int64_t i) { to[i] = i == 0 ? *left * *right : i - 1; });
  return factors;
}

}  // namespace lodflow::cuda
