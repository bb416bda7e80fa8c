#include "platform/cuda/kernel_chain.h"

#include "platform/cuda/check.h"
#include "platform/cuda/primitives.h"

#if CUDART_VERSION < 13000
#define cudaGraphAddDependencies cudaGraphAddDependencies_v2
#endif

namespace lodflow::cuda {

KernelChain::Graph KernelChain::GraphOf(const std::function<void()>& work) {
  cudaGraph_t graph = nullptr;
  CheckCuda(cudaGraphCreate(&graph, 0), "create a graph");
  graph_.reset(graph, cudaGraphDestroy);
  last_ = nullptr;
  work();
  cudaGraphExec_t ready = nullptr;
  CheckCuda(cudaGraphInstantiate(&ready, std::exchange(graph_, {}).get()), "prepare a graph");
  return {ready, cudaGraphExecDestroy};
}

void KernelChain::Add(void* kernel, int64_t blocks, int threads, const void* argument,
                      int shared_bytes) {
  if (shared_bytes > 0) {
    CheckCuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "give a kernel its shared memory");
  }
  const bool overlaps = ArchitectureOf(device_) >= 90;
  void* arguments[] = {const_cast<void*>(argument)};
  if (!graph_) {
    cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
    dependent.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {dim3(blocks),
                                       dim3(threads),
                                       static_cast<size_t>(shared_bytes),
                                       static_cast<cudaStream_t>(device_.stream()),
                                       &dependent,
                                       overlaps ? 1U : 0U};
    return CheckCuda(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
  }
  const cudaKernelNodeParams parameters = {
      kernel, dim3(blocks), dim3(threads), static_cast<unsigned>(shared_bytes), arguments, nullptr};
  cudaGraphNode_t previous = last_;
  CheckCuda(cudaGraphAddKernelNode(&last_, graph_.get(), nullptr, 0, &parameters), "add a kernel");
  if (previous == nullptr) return;
  cudaGraphEdgeData edge = {};
  if (overlaps) {
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
  }
  CheckCuda(cudaGraphAddDependencies(graph_.get(), &previous, &last_, &edge, 1), "order kernels");
}

}  // namespace lodflow::cuda
