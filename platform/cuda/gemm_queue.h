// Chooses the kernel for each GEMM of a GPU, and holds back those that can share a launch.
#pragma once

#include <cublas_v2.h>

#include <array>

#include "platform/cuda/rounded_matrix.h"
#include "platform/device_context.h"
#include "platform/memory/pooled.h"

namespace lodflow::cuda {

class GemmQueue {
 public:
  explicit GemmQueue(DeviceContext& device) : device_(device) {}

  /// With `hold`, it may wait for Release. A null `a` is a matrix of ones, if the GEMM IsSmall.
  void Multiply(const Product& gemm, bool hold);
  /// As those of RoundedOperands.
  int64_t BytesOfCopy(const Product& gemm) const;
  void WriteCopy(const Product& gemm, std::byte* to);
  void MultiplyCopy(const Product& gemm, bool hold);
  /// Launches or drops what was held back.
  void Release(bool launch);
  /// To be called when the device has a new stream.
  void FollowStream();

 private:
  /// The grouped kernels.
  enum Kernel { kTf32, kSplit, kSmall, kKernels };

  /// kKernels stands for cuBLAS.
  Kernel KernelFor(const Product& p, Precision precision, bool hold) const;
  bool Rounds(const Product& p, bool hold) const;
  void Launch(Kernel kernel, std::span<const Product> gemms);
  RoundedMatrix Rounded(const FloatMatrix& matrix, OperandType type, bool hold);
  void MultiplyRounded(const Product& p, const RoundedMatrix& a, bool hold);
  void MultiplyAsStored(const Product& p, Precision precision);
  /// `factors` are those of GemmFactors, if the operands are scaled.
  void CallCublas(const Product& p, DataType sum_type, cublasComputeType_t compute,
                  const float* factors = nullptr);
  cublasHandle_t Cublas();

  DeviceContext& device_;
  cublasHandle_t cublas_ = nullptr;
  std::array<PooledVector<Product>, kKernels> held_;
  /// The GEMMs of a group often share an operand, and none of them writes it.
  PooledVector<RoundedMatrix> rounded_;
};

}  // namespace lodflow::cuda
