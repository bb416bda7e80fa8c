#include <map>
#include <mutex>

#include "operators/recurrent/engine/cuda/paths.h"

namespace lodflow::recurrent {
namespace {

// With all of a multiprocessor's shared memory, it stands for any kernel that fills one.
__global__ void Occupant() {}

}  // namespace

int AllowLargeLaunches(const void* kernel, int device) {
  int bytes = 0;
  CheckCuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
            "describe the GPU");
  CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
            "give a kernel shared memory");
  CheckCuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
            "allow large clusters");
  return bytes;
}

ClusterCapacity CapacityOfClusters(int device, int64_t blocks) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, int64_t>, ClusterCapacity>;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({device, blocks}); found != known.end()) return found->second;
  const auto* kernel = reinterpret_cast<const void*>(Occupant);
  ClusterCapacity capacity = {.shared_bytes = AllowLargeLaunches(kernel, device)};
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(blocks), 1, 1};
  const cudaLaunchConfig_t config = {
      dim3(blocks), dim3(kWarp), static_cast<size_t>(capacity.shared_bytes), nullptr, &cluster, 1};
  if (cudaOccupancyMaxActiveClusters(&capacity.clusters, kernel, &config) != cudaSuccess) {
    cudaGetLastError();
    capacity.clusters = 0;
  }
  return known[{device, blocks}] = capacity;
}

}  // namespace lodflow::recurrent
