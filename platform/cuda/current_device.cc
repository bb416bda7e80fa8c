// cudaGetDevice and cudaSetDevice would not do: going back to GPU 0, which a thread has by default,
// would make a context there, at a cost of hundreds of megabytes.
#include "platform/cuda/current_device.h"

#include <cudaTypedefs.h>

#include "platform/cuda/check.h"

namespace lodflow::cuda {
namespace {

template <class Function>
Function FromDriver(const char* name) {
  void* function = nullptr;
  CheckCuda(cudaGetDriverEntryPointByVersion(name, &function, 4000, cudaEnableDefault),
            "find its driver");
  LODFLOW_CHECK(function != nullptr, "the CUDA driver has no {}", name);
  return reinterpret_cast<Function>(function);
}

struct Driver {
  PFN_cuCtxGetCurrent_v4000 get = FromDriver<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set = FromDriver<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
};

const Driver& TheDriver() {
  static const Driver driver;
  return driver;
}

}  // namespace

void* SelectDevice(int device) {
  CUcontext previous = nullptr;
  TheDriver().get(&previous);
  CheckCuda(cudaSetDevice(device), "select the GPU");
  return previous;
}

void RestoreContext(void* context) noexcept { TheDriver().set(static_cast<CUcontext>(context)); }

}  // namespace lodflow::cuda
