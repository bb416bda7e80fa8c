// Mixed precision. A GEMM has three types, which need not be the same:
//
//                   storage    operand    accumulator
//   float64         float64    float64    float64
//   float32         float32    float32    float32
//   Options::tf32   float32    TF32       float32
//   bfloat16        bfloat16   bfloat16   float32
//   float16         float16    float16    float32
//
// Kernels take the first two as template arguments, and the third from accumulator.h.
#pragma once

#include <compare>

#include "platform/accumulator.h"
#include "platform/data_type.h"

namespace lodflow {

/// What a multiplier takes. TF32 has the range of float32 and 10 bits of fraction. No tensor holds
/// it, so it is not a DataType.
enum class OperandType : uint8_t { kFloat16, kBFloat16, kTf32, kFloat32, kFloat64 };

inline int64_t SizeOf(OperandType type) {
  return type == OperandType::kFloat64 ? 8 : (type >= OperandType::kTf32 ? 4 : 2);
}

struct Precision {
  /// The precision that takes stored values as they are. Throws unless they are floating-point.
  static Precision Of(DataType storage);

  auto operator<=>(const Precision&) const = default;

  /// The type of the tensors.
  DataType storage = DataType::kFloat32;
  /// What their values may be rounded to before they are multiplied. Where a device has no kernel
  /// that gains from it, they are not rounded.
  OperandType operand = OperandType::kFloat32;
  /// The type of the sums. A result is rounded to `storage` once, after the epilogue.
  DataType accumulator = DataType::kFloat32;
};

inline constexpr Precision kTf32Precision = {.operand = OperandType::kTf32};

}  // namespace lodflow
