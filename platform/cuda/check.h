#pragma once

#include <cuda_runtime_api.h>

#include "platform/error.h"

namespace lodflow {

inline void CheckCuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  Fail("CUDA failed to {}: {}", what, cudaGetErrorString(status));
}

inline void CheckLaunch() { CheckCuda(cudaGetLastError(), "launch a kernel"); }

}  // namespace lodflow
