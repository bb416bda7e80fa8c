#include "platform/cuda/check.h"
#include "platform/cuda/primitives.h"

namespace lodflow::cuda {
namespace {

// All kernels of the library are compiled for the same architectures, so any tells of the others.
__global__ void Probe() {}

}  // namespace

int CodeArchitecture() {
  cudaFuncAttributes compiled;
  const cudaError_t status = cudaFuncGetAttributes(&compiled, Probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    Fail(
        "this build of lodflow has no code that this GPU and its driver take ({}); build it again "
        "on this machine, or name the GPU's architecture in CUDAARCHS",
        cudaGetErrorString(status));
  }
  CheckCuda(status, "describe a kernel");
  return compiled.ptxVersion;
}

}  // namespace lodflow::cuda
