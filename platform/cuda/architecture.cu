#include <algorithm>
#include <cstdlib>

#include "platform/cuda/check.h"
#include "platform/cuda/primitives.h"

namespace lodflow::cuda {
namespace {

// All kernels of the library are compiled for the same architectures, so any tells of the others.
__global__ void Probe() {}

}  // namespace

int DeviceArchitecture(int device) {
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value = 0;
    CheckCuda(cudaDeviceGetAttribute(&value, attribute, device), "describe the GPU");
    return value;
  };
  const int own =
      10 * ask(cudaDevAttrComputeCapabilityMajor) + ask(cudaDevAttrComputeCapabilityMinor);
  const char* setting = std::getenv("LODFLOW_CUDA_ARCHITECTURE");
  if (setting == nullptr) return own;
  const int older = std::atoi(setting);
  LODFLOW_CHECK(older >= 75, "LODFLOW_CUDA_ARCHITECTURE is '{}'; it must be a number such as 80",
                setting);
  return std::min(own, older);
}

int CodeArchitecture(int device) {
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
  return std::min(compiled.ptxVersion, DeviceArchitecture(device));
}

}  // namespace lodflow::cuda
