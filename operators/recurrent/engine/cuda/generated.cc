// Compiles a cell's kernels with NVRTC.
#include "operators/recurrent/engine/cell_source.h"
#include "operators/recurrent/engine/cuda/paths.h"
#include "operators/recurrent/engine/generated_cell.h"
#include "platform/codegen/cuda/runtime_kernels.h"
#include "platform/cuda/primitives.h"

namespace lodflow::recurrent {

// All are compiled at once, so that no later batch has to wait for one.
void LoadKernels(CellCode& code, int units, DataType type, const DeviceContext& device) {
  const auto texts = SourcesOf(code, units, device.PrecisionOf(type),
                               cuda::DeviceArchitecture(device.place().device));
  std::vector<KernelSource> sources;
  sources.reserve(texts.size());
  for (const auto& [key, text] : texts) sources.push_back({text});
  const std::vector<const void*> kernels = RuntimeKernels(sources, device.place().device);
  auto kernel = kernels.begin();
  for (const auto& [key, text] : texts) code.kernels[key] = *kernel++;
}

const void* RuntimeKernel(const DeviceContext& device, std::span<const Job> jobs,
                          const KernelKey& key) {
  const Job& job = jobs[0];
  const Specialization known = SpecializationOf(jobs);
  CellCode::RuntimeKernels& cache = *job.code->runtime_kernels;
  const std::lock_guard lock(cache.mutex);
  const void*& kernel = cache.kernels[{key, known}];
  if (kernel == nullptr) {
    const KernelSource source = {SourceOf(*job.code, key, known)};
    const void* compiled = RuntimeKernels({&source, 1}, device.place().device)[0];
    if (key.path == KernelPath::kMma) AllowLargeLaunches(compiled, device.place().device);
    kernel = compiled;
  }
  return kernel;
}

}  // namespace lodflow::recurrent
