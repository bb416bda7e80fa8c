// Kernels that run one after another, at once or as a CUDA graph.
#pragma once

#include <functional>
#include <memory>

#include "platform/device_context.h"

struct CUgraph_st;
struct CUgraphNode_st;
struct CUgraphExec_st;

namespace lodflow::cuda {

/// On Hopper, a kernel of a chain starts while the one before still runs (programmatic dependent
/// launch). So each must call AwaitPrevious before it touches what others may read or write.
class KernelChain {
 public:
  using Graph = std::shared_ptr<CUgraphExec_st>;

  explicit KernelChain(DeviceContext& device) : device_(device) {}

  DeviceContext& device() const { return device_; }

  template <class Argument>
  void Launch(void (*kernel)(Argument), int64_t blocks, int threads, const Argument& argument,
              int shared_bytes = 0) {
    if (blocks > 0) Add(reinterpret_cast<void*>(kernel), blocks, threads, &argument, shared_bytes);
  }

  /// The kernels that `work` launches, as a graph. No stream is captured for it, since that would
  /// make cudaDeviceSynchronize fail in all other threads.
  Graph GraphOf(const std::function<void()>& work);

 private:
  void Add(void* kernel, int64_t blocks, int threads, const void* argument, int shared_bytes);

  DeviceContext& device_;
  std::shared_ptr<CUgraph_st> graph_;
  CUgraphNode_st* last_ = nullptr;
};

#ifdef __CUDACC__

__device__ inline void AwaitPrevious() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

#endif

}  // namespace lodflow::cuda
