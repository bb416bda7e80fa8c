// MapTiles for the GPU: runs a recorded Expression by a kernel that is generated from it.
#pragma once

#include <atomic>
#include <span>

#include "operators/math/broadcast.h"
#include "platform/codegen/cuda/runtime_kernels.h"
#include "platform/expression.h"

namespace lodflow {

/// It serves every shape.
KernelSource MapSource(const Expression& expression, DataType type);

/// Keeps the kernels of one expression on one GPU. Run is in the CUDA library.
class GeneratedMap {
 public:
  template <class T>
  void Run(DeviceContext& device, const Expression& expression,
           std::span<const Operand<T>> operands, std::span<T* const> outputs, int64_t count) const;

 private:
  mutable std::array<std::atomic<const void*>, kNumDataTypes> kernels_ = {};
};

}  // namespace lodflow
