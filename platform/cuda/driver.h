#pragma once

#include <cudaTypedefs.h>

#include "platform/cuda/check.h"

namespace lodflow::cuda {

/// A function of the driver, as it was in that version of CUDA. Nothing links to the driver.
template <class Function>
Function FromDriver(const char* name, int version) {
  void* function = nullptr;
  CheckCuda(cudaGetDriverEntryPointByVersion(name, &function, version, cudaEnableDefault),
            "find its driver");
  LODFLOW_CHECK(function != nullptr, "the CUDA driver has no {}", name);
  return reinterpret_cast<Function>(function);
}

}  // namespace lodflow::cuda
