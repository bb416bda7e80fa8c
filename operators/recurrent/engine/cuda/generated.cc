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
  const CellSources all = SourcesOf(code, units, type, 10 * major, device.tf32);
  std::vector<KernelSource> sources;
  for (const std::string& text : {all.step, all.cluster, all.grid, all.column}) {
    if (!text.empty()) sources.push_back({text});
  }
  const std::vector<const void*> kernels = RuntimeKernels(sources, device.place().device);
  auto kernel = kernels.begin();
  code.step_kernels[type == DataType::kFloat64] = *kernel++;
  if (!all.cluster.empty()) code.cluster_kernels.at(all.cluster_limit) = *kernel++;
  if (!all.grid.empty()) code.grid_kernels[device.tf32] = *kernel++;
  if (!all.column.empty()) code.column_kernel = *kernel;
}

}  // namespace lodflow::recurrent
