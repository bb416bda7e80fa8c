// cudaGetDevice and cudaSetDevice would not do: going back to GPU 0, which a thread has by default,
// would make a context there, at a cost of hundreds of megabytes.
#include "platform/cuda/current_device.h"

#include <dlfcn.h>

#include <atomic>

#include "platform/cuda/driver.h"

namespace lodflow::cuda {
namespace {

// Set before the first context is replaced.
std::atomic<PFN_cuCtxSetCurrent_v4000> set_context = nullptr;

}  // namespace

void* SelectDevice(int device) {
  static const auto get_context = [] {
    set_context = FromDriver<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent", 4000);
    // A static model is destroyed after the runtime has let go of the driver.
    dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    return FromDriver<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent", 4000);
  }();
  CUcontext previous = nullptr;
  get_context(&previous);
  CheckCuda(cudaSetDevice(device), "select the GPU");
  return previous;
}

void RestoreContext(void* context) noexcept { set_context.load()(static_cast<CUcontext>(context)); }

}  // namespace lodflow::cuda
