// What the callers of cuBLAS and cuBLASLt share.
#pragma once

#include <cublas_v2.h>

#include "platform/data_type.h"

namespace lodflow::cuda {

inline void CheckCublas(cublasStatus_t status, const char* what) {
  LODFLOW_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLAS failed to {}: {}", what,
                cublasGetStatusString(status));
}

inline cudaDataType CublasType(DataType type) {
  if (type == DataType::kFloat16) return CUDA_R_16F;
  if (type == DataType::kBFloat16) return CUDA_R_16BF;
  return type == DataType::kFloat32 ? CUDA_R_32F : CUDA_R_64F;
}

}  // namespace lodflow::cuda
