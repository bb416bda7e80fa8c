// Mixed precision. A GEMM has three types, which need not be the same:
//
//                        storage    operand                       accumulator
//   float64 tensors      float64    float64                       float64
//   float32 tensors      float32    that of Options::precision    float32
//   bfloat16 tensors     bfloat16   bfloat16                      float32
//   float16 tensors      float16    float16                       float32
//
// Kernels take the first two as template arguments, and the third from accumulator.h.
#pragma once

#include <compare>
#include <string_view>

#include "platform/accumulator.h"
#include "platform/data_type.h"

namespace lodflow {

/// What a multiplier takes, from the fewest bits to the most.
enum class OperandType : uint8_t {
  kBFloat16,
  kFloat16,
  /// The range of float32 and the digits of float16.
  kTf32,
  /// A float32 as the exact sum of three bfloat16 numbers, which tensor cores can multiply.
  kBFloat16x3,
  kFloat32,
  kFloat64
};

/// One of those that a user can choose: float32, tf32, float16 or bfloat16.
OperandType ParsePrecision(std::string_view name);

struct Precision {
  /// The precision that takes stored values as they are. Throws unless they are floating-point.
  static Precision Of(DataType storage);

  auto operator<=>(const Precision&) const = default;

  /// Whether float32 values may lose digits.
  bool Rounds() const { return storage == DataType::kFloat32 && operand <= OperandType::kTf32; }
  bool RoundsTo16Bits() const { return Rounds() && operand != OperandType::kTf32; }

  /// The type of the tensors.
  DataType storage = DataType::kFloat32;
  /// What their values may be converted to before they are multiplied. Where that would gain
  /// nothing, a type with more bits serves.
  OperandType operand = OperandType::kFloat32;
  /// The type of the sums. A result is rounded to `storage` once, after the epilogue.
  DataType accumulator = DataType::kFloat32;
};

inline constexpr Precision kTf32Precision = {.operand = OperandType::kTf32};

}  // namespace lodflow
