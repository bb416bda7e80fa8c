#include "platform/precision.h"

namespace lodflow {

OperandType ParsePrecision(std::string_view name) {
  if (name == "float32") return OperandType::kFloat32;
  if (name == "tf32") return OperandType::kTf32;
  if (name == "float16") return OperandType::kFloat16;
  if (name == "bfloat16") return OperandType::kBFloat16;
  Fail("the precision is '{}'; it must be float32, tf32, float16, bfloat16 or int8", name);
}

Precision Precision::Of(DataType storage) {
  switch (storage) {
    case DataType::kFloat16:
      return {storage, OperandType::kFloat16, kTypeOf<Accumulator<float16>>};
    case DataType::kBFloat16:
      return {storage, OperandType::kBFloat16, kTypeOf<Accumulator<bfloat16>>};
    case DataType::kFloat32:
      return {storage, OperandType::kFloat32, storage};
    case DataType::kFloat64:
      return {storage, OperandType::kFloat64, storage};
    default:
      Fail("cannot compute in {}; cast it to float32 first", storage);
  }
}

}  // namespace lodflow
