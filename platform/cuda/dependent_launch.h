// Programmatic dependent launch. The host queues long work in chunks, so that the GPU can start on
// the first while the host still prepares the rest. In code for Hopper or later, a chunk can also
// start while the last blocks of the one before still run.
#pragma once

#include "platform/cuda/primitives.h"
#include "platform/for_each.h"

namespace lodflow::cuda {

/// A chunk's kernel calls this first.
__device__ inline void BeginChunk() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

/// And this last, since later kernels wait only for the last chunk.
__device__ inline void EndChunk() {
#if __CUDA_ARCH__ >= 900
  if (blockIdx.x + 1 == gridDim.x) cudaGridDependencySynchronize();
#endif
}

/// `follows` says that the launch just before was an independent chunk.
template <class... Parameters, class... Arguments>
void LaunchChunk(DeviceContext& device, bool follows, void (*kernel)(Parameters...), int64_t blocks,
                 dim3 block, const Arguments&... arguments) {
  cudaLaunchAttribute dependent = {cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      dim3(blocks),     block,      0,
      StreamOf(device), &dependent, follows && ArchitectureOf(device) >= 90 ? 1U : 0U};
  CheckCuda(cudaLaunchKernelEx(&config, kernel, arguments...), "launch a kernel");
}

}  // namespace lodflow::cuda
