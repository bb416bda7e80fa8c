// cuBLASLt is column-major, so it computes cᵀ = bᵀ · aᵀ, and the rows of a are its columns.
#include "platform/cuda/half_gemm_plans.h"

#include <algorithm>
#include <bit>

#include "platform/cuda/cublas.h"

namespace lodflow::cuda {
namespace {

constexpr int64_t kWorkspace = 8 << 20;

cublasLtEpilogue_t EpilogueOf(const HalfGemm& gemm) {
  constexpr cublasLtEpilogue_t kEpilogues[][2] = {
      {CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS},
      {CUBLASLT_EPILOGUE_RELU, CUBLASLT_EPILOGUE_RELU_BIAS},
      {CUBLASLT_EPILOGUE_GELU, CUBLASLT_EPILOGUE_GELU_BIAS},
      {CUBLASLT_EPILOGUE_GELU_AUX, CUBLASLT_EPILOGUE_GELU_AUX_BIAS}};
  const int kind = gemm.sums != nullptr ? 3 : static_cast<int>(gemm.activation);
  return kEpilogues[kind][gemm.bias != nullptr ? 1 : 0];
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

template <class Value>
void Set(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name, const Value& value) {
  CheckCublas(cublasLtMatrixLayoutSetAttribute(layout, name, &value, sizeof(Value)),
              "describe a matrix");
}

}  // namespace

int64_t HalfGemm::MostRowsLike(int64_t rows) {
  const auto step =
      static_cast<int64_t>(std::max<uint64_t>(std::bit_floor<uint64_t>(rows) / 8, 16));
  return (rows + step - 1) / step * step;
}

void HalfGemmPlans::Describe(const HalfGemm& gemm, Plan& plan) {
  const auto describe = [&](cublasLtMatrixLayout_t layout, DataType type, int64_t rows,
                            int64_t width, bool transposed, int64_t pitch, int64_t stride) {
    if (transposed) std::swap(rows, width);
    CheckCublas(
        cublasLtMatrixLayoutInit(layout, CublasType(type), width, rows, pitch > 0 ? pitch : width),
        "describe a matrix");
    if (gemm.batch.count == 1) return;
    Set(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(gemm.batch.count));
    Set(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride);
  };
  describe(&plan.a, gemm.operands, gemm.m, gemm.k, gemm.transpose_a, gemm.a_pitch, gemm.batch.a);
  describe(&plan.b, gemm.operands, gemm.k, gemm.n, gemm.transpose_b, gemm.b_pitch, gemm.batch.b);
  describe(&plan.c, gemm.result, gemm.m, gemm.n, false, 0, gemm.m * gemm.n);
  Set(&plan.operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
  if (gemm.sums == nullptr) return;
  Set(&plan.operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, gemm.sums);
  Set(&plan.operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, gemm.n);
}

HalfGemmPlans::Plan HalfGemmPlans::Make(const HalfGemm& gemm) {
  if (handle_ == nullptr) CheckCublas(cublasLtCreate(&handle_), "start");
  Plan plan = {};
  CheckCublas(cublasLtMatmulDescInit(&plan.operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
              "describe a GEMM");
  Set(&plan.operation, CUBLASLT_MATMUL_DESC_EPILOGUE, EpilogueOf(gemm));
  Set(&plan.operation, CUBLASLT_MATMUL_DESC_TRANSA, gemm.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  Set(&plan.operation, CUBLASLT_MATMUL_DESC_TRANSB, gemm.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  Describe(gemm, plan);

  cublasLtMatmulPreferenceOpaque_t preference = {};
  CheckCublas(cublasLtMatmulPreferenceInit(&preference), "take a preference");
  Set(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspace});
  // The operands of a batch may be as little as 8 elements apart.
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES}) {
    Set(&preference, operand, uint32_t{16});
  }
  // Partial sums stay in float32.
  Set(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  int found = 0;
  CheckCublas(cublasLtMatmulAlgoGetHeuristic(handle_, &plan.operation, &plan.b, &plan.a, &plan.c,
                                             &plan.c, &preference, 1, &plan.choice, &found),
              "choose an algorithm");
  LODFLOW_CHECK(found > 0, "cuBLAS has no algorithm for [{}, {}] · [{}, {}] in {}", gemm.m, gemm.k,
                gemm.k, gemm.n, gemm.operands);
  return plan;
}

void HalfGemmPlans::Multiply(DeviceContext& device, const HalfGemm& gemm) {
  if (gemm.m == 0) return;
  HalfGemm most = gemm;
  int64_t& rows = gemm.transpose_a ? most.k : most.m;
  rows = HalfGemm::MostRowsLike(rows);
  const std::array<int64_t, 9> key = {most.m,
                                      most.n,
                                      most.k,
                                      gemm.batch.count,
                                      gemm.transpose_a ? 1 : 0,
                                      gemm.transpose_b ? 1 : 0,
                                      static_cast<int>(gemm.operands),
                                      static_cast<int>(gemm.result),
                                      EpilogueOf(gemm)};
  auto known = plans_.find(key);
  if (known == plans_.end()) known = plans_.emplace(key, Make(most)).first;
  Plan& plan = known->second;
  Describe(gemm, plan);
  const Buffer workspace = device.allocator().Allocate(kWorkspace);
  const float one = 1, zero = 0;
  CheckCublas(
      cublasLtMatmul(handle_, &plan.operation, &one, gemm.b, &plan.b, gemm.a, &plan.a, &zero,
                     gemm.c, &plan.c, gemm.c, &plan.c, &plan.choice.algo, workspace.data(),
                     kWorkspace, static_cast<cudaStream_t>(device.stream())),
      "multiply");
}

}  // namespace lodflow::cuda
