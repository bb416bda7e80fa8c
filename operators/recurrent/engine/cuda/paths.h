// The GPU's ways to run jobs. The jobs have one cell, size and list of sequences, which is not
// empty.
#pragma once

#include <algorithm>

#include "operators/recurrent/engine/cuda/launch.h"
#include "operators/recurrent/engine/workspace.h"
#include "platform/cuda/check.h"
#include "platform/cuda/primitives.h"
#include "platform/divide_up.h"

namespace lodflow::recurrent {

/// An estimate of the time, or 0 if the cell does not fit.
int64_t CyclesOnClusters(const DeviceContext& device, std::span<const Job> jobs,
                         const Sequences& sequences);
void RunOnClusters(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences);
/// Returns false if the cell does not fit, or would not beat another path's estimate.
bool RunOnTensorCores(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences,
                      int64_t rival_cycles);
int64_t CyclesInWorkspace(std::span<const Job> jobs, const Sequences& sequences);
void RunInWorkspace(DeviceContext& device, std::span<const Job> jobs, const Sequences& sequences);

/// A kernel that is specialized for jobs like these. The first call for each compiles it.
const void* RuntimeKernel(const DeviceContext& device, std::span<const Job> jobs,
                          const KernelKey& key);

/// For a kernel that takes a whole multiprocessor for each block.
struct ClusterCapacity {
  int clusters = 0;  ///< How many are resident at once.
  int shared_bytes = 0;
};
ClusterCapacity CapacityOfClusters(int device, int64_t blocks);
/// Lets a kernel have the largest clusters and all shared memory, whose size it returns.
int AllowLargeLaunches(const void* kernel, int device);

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
inline int ArchitectureOf(const void* kernel, int device) {
  cudaFuncAttributes compiled;
  CheckCuda(cudaFuncGetAttributes(&compiled, kernel), "describe a kernel");
  return std::min(compiled.ptxVersion, cuda::DeviceArchitecture(device));
}

}  // namespace lodflow::recurrent
