#include "operators/recurrent/engine/generated_cell.h"
#include "platform/codegen/cuda/runtime_kernels.h"
#include "platform/cuda/check.h"

namespace lodflow::recurrent {

// All are compiled at once, so that no later batch has to wait for one.
void LoadKernels(CellCode& code, int units, DataType type, const DeviceContext& device) {
  int major = 0;
  CheckCuda(
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device.place().device),
      "describe the GPU");
  const auto texts = SourcesOf(code, units, device.PrecisionOf(type), 10 * major);
  std::vector<KernelSource> sources;
  sources.reserve(texts.size());
  for (const auto& [key, text] : texts) sources.push_back({text});
  const std::vector<const void*> kernels = RuntimeKernels(sources, device.place().device);
  auto kernel = kernels.begin();
  for (const auto& [key, text] : texts) code.kernels[key] = *kernel++;
}

}  // namespace lodflow::recurrent
