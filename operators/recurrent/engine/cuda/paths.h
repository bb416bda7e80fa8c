// The GPU's ways to run jobs. The jobs have one cell, size and list of sequences, which is not
// empty.
#pragma once

#include "operators/recurrent/engine/cuda/launch.h"
#include "operators/recurrent/engine/workspace.h"
#include "platform/cuda/check.h"

namespace lodflow::recurrent {

/// Returns false if the cell does not fit.
bool RunOnClusters(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences);
void RunInWorkspace(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences);

inline int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
Buffer Upload(DeviceContext& device, const PooledVector<T>& list) {
  const int64_t bytes = std::ssize(list) * sizeof(T);
  Buffer copy = device.allocator().Allocate(bytes);
  device.Copy(copy.data(), device.place(), list.data(), Place::Cpu(), bytes);
  return copy;
}

inline void Launch(const cudaLaunchConfig_t& config, const void* kernel, void* argument) {
  CheckCuda(cudaLaunchKernelExC(&config, kernel, &argument), "launch a recurrent kernel");
}

/// The architecture that the kernel's code is for, as in 90. A GPU may be given an older one's.
inline int ArchitectureOf(const void* kernel) {
  cudaFuncAttributes compiled;
  CheckCuda(cudaFuncGetAttributes(&compiled, kernel), "describe a kernel");
  return compiled.ptxVersion;
}

}  // namespace lodflow::recurrent
