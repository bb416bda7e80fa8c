#include "operators/fusion/generated_map.h"

#include <algorithm>

#include "operators/fusion/cuda/map_kernel.h"
#include "operators/math/formula.h"
#include "platform/cuda/check.h"

namespace lodflow {

using generated::MapLaunch;
static_assert(MapLaunch::kMaxOperands == kMaxOperands && MapLaunch::kMaxAxes == Dims::kMaxRank);

template <class T>
void GeneratedMap::Run(DeviceContext& device, const Expression& expression,
                       std::span<const Operand<T>> operands, std::span<T* const> outputs,
                       int64_t count) const {
  std::atomic<const void*>& kernel = kernels_[static_cast<int>(kTypeOf<T>)];
  if (kernel == nullptr) {
    const KernelSource source = MapSource(expression, kTypeOf<T>);
    kernel = RuntimeKernels({&source, 1}, device.place().device)[0];
  }
  if (count == 0) return;

  MapLaunch launch = {.count = count, .plain = true};
  for (int k = 0; k < std::ssize(operands); ++k) {
    if (!expression.Reads(k)) continue;
    const Broadcast& broadcast = operands[k].broadcast;
    launch.inputs[k] = {operands[k].data, broadcast.rank, broadcast.first_stretched};
    std::copy_n(broadcast.sizes.begin(), broadcast.rank, launch.inputs[k].sizes);
    launch.plain &= broadcast.rank == 0;
  }
  std::ranges::copy(outputs, launch.outputs);

  constexpr int64_t kThreads = 256;
  constexpr int64_t kMaxBlocks = 1 << 16;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(std::min((count - 1) / kThreads + 1, kMaxBlocks));
  config.blockDim = dim3(kThreads);
  config.stream = static_cast<cudaStream_t>(device.stream());
  void* arguments[] = {&launch};
  CheckCuda(cudaLaunchKernelExC(&config, kernel, arguments), "launch a generated kernel");
}

template void GeneratedMap::Run(DeviceContext&, const Expression&, std::span<const Operand<float>>,
                                std::span<float* const>, int64_t) const;
template void GeneratedMap::Run(DeviceContext&, const Expression&, std::span<const Operand<double>>,
                                std::span<double* const>, int64_t) const;

}  // namespace lodflow
