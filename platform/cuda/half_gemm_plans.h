#pragma once

#include <cublasLt.h>

#include <array>
#include <map>

#include "platform/cuda/half_gemm.h"

namespace lodflow::cuda {

/// Asking cuBLASLt for an algorithm takes longer than a small GEMM, so a context keeps the answers.
class HalfGemmPlans {
 public:
  void Multiply(DeviceContext& device, const HalfGemm& gemm);

 private:
  struct Plan {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t a, b, c;
    cublasLtMatmulHeuristicResult_t choice;
  };

  Plan Make(const HalfGemm& gemm);
  static void Describe(const HalfGemm& gemm, Plan& plan);

  cublasLtHandle_t handle_ = nullptr;
  std::map<std::array<int64_t, 9>, Plan> plans_;
};

}  // namespace lodflow::cuda
