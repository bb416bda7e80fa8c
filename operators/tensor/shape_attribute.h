#pragma once

#include "framework/operator.h"

namespace lodflow {

/// The `shape` attribute of an operator that makes a tensor from nothing. An empty one is a scalar.
inline Dims ShapeAttr(Operator& op) {
  const Dims dims(op.RequiredAttr<std::vector<int64_t>>("shape", "The shape of the result."));
  return dims.rank() > 0 ? dims : Dims{1};
}

inline const Dims& Known(const Dims& dims) {
  LODFLOW_CHECK(dims.Product() != kUnknown, "the shape {} has a negative size", dims);
  return dims;
}

}  // namespace lodflow
