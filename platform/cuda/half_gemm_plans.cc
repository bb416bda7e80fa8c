// cuBLASLt is column-major, so it computes cᵀ = bᵀ · aᵀ, and the rows of a are its columns.
#include "platform/cuda/half_gemm_plans.h"

#include <algorithm>
#include <bit>

#include "platform/cuda/cublas.h"

namespace lodflow::cuda {
namespace {

cublasLtEpilogue_t EpilogueOf(const HalfGemm& gemm) {
  constexpr cublasLtEpilogue_t kEpilogues[][2] = {
      {CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS},
      {CUBLASLT_EPILOGUE_RELU, CUBLASLT_EPILOGUE_RELU_BIAS},
      {CUBLASLT_EPILOGUE_GELU, CUBLASLT_EPILOGUE_GELU_BIAS}};
  return kEpilogues[static_cast<int>(gemm.activation)][gemm.bias != nullptr ? 1 : 0];
}

template <class Value>
void Set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, const Value& value) {
  CheckCublas(cublasLtMatmulDescSetAttribute(operation, name, static_cast<const void*>(&value),
                                             sizeof(Value)),
              "describe a GEMM");
}

template <class Value>
void Set(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name,
         const Value& value) {
  CheckCublas(cublasLtMatmulPreferenceSetAttribute(preference, name, &value, sizeof(Value)),
              "take a preference");
}

void Describe(cublasLtMatrixLayoutOpaque_t& layout, DataType type, int64_t rows, int64_t width) {
  CheckCublas(cublasLtMatrixLayoutInit(&layout, CublasType(type), width, rows, width),
              "describe a matrix");
}

}  // namespace

int64_t HalfGemm::MostRowsLike(int64_t rows) {
  const auto step =
      static_cast<int64_t>(std::max<uint64_t>(std::bit_floor<uint64_t>(rows) / 8, 16));
  return (rows + step - 1) / step * step;
}

HalfGemmPlans::Plan HalfGemmPlans::Make(const HalfGemm& gemm, int64_t most_rows) {
  if (handle_ == nullptr) CheckCublas(cublasLtCreate(&handle_), "start");
  Plan plan = {};
  CheckCublas(cublasLtMatmulDescInit(&plan.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
              "describe a GEMM");
  Set(&plan.operation, CUBLASLT_MATMUL_DESC_EPILOGUE, EpilogueOf(gemm));
  Set(&plan.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
  Describe(plan.weights, gemm.operands, gemm.k, gemm.n);
  Describe(plan.rows, gemm.operands, most_rows, gemm.k);
  Describe(plan.result, gemm.result, most_rows, gemm.n);

  cublasLtMatmulPreferenceOpaque_t preference = {};
  CheckCublas(cublasLtMatmulPreferenceInit(&preference), "take a preference");
  Set(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{HalfGemm::kWorkspace});
  // Partial sums stay in float32.
  Set(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  int found = 0;
  CheckCublas(cublasLtMatmulAlgoGetHeuristic(handle_, &plan.operation, &plan.weights, &plan.rows,
                                             &plan.result, &plan.result, &preference, 1,
                                             &plan.choice, &found),
              "choose an algorithm");
  LODFLOW_CHECK(found > 0, "cuBLAS has no algorithm for [{}, {}] · [{}, {}] in {}", gemm.m, gemm.k,
                gemm.k, gemm.n, gemm.operands);
  return plan;
}

void HalfGemmPlans::Multiply(DeviceContext& device, const HalfGemm& gemm) {
  if (gemm.m == 0) return;
  const int64_t most_rows = HalfGemm::MostRowsLike(gemm.m);
  const std::array<int64_t, 6> key = {most_rows,
                                      gemm.n,
                                      gemm.k,
                                      static_cast<int>(gemm.operands),
                                      static_cast<int>(gemm.result),
                                      EpilogueOf(gemm)};
  auto known = plans_.find(key);
  if (known == plans_.end()) known = plans_.emplace(key, Make(gemm, most_rows)).first;
  Plan& plan = known->second;
  Set(&plan.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
  Describe(plan.rows, gemm.operands, gemm.m, gemm.k);
  Describe(plan.result, gemm.result, gemm.m, gemm.n);
  const Buffer own =
      gemm.workspace == nullptr ? device.allocator().Allocate(HalfGemm::kWorkspace) : Buffer();
  const float one = 1, zero = 0;
  CheckCublas(cublasLtMatmul(handle_, &plan.operation, &one, gemm.b, &plan.weights, gemm.a,
                             &plan.rows, &zero, gemm.c, &plan.result, gemm.c, &plan.result,
                             &plan.choice.algo, own ? own.data() : gemm.workspace,
                             HalfGemm::kWorkspace, static_cast<cudaStream_t>(device.stream())),
              "multiply");
}

}  // namespace lodflow::cuda
