#include "platform/precision.h"

namespace lodflow {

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
