#pragma once

#include <vector>

#include "framework/context.h"

namespace lodflow {

/// Elements that a program writes out, in the attribute `values` or in the one for their type.
class WrittenValues {
 public:
  explicit WrittenValues(Operator& op);

  DataType dtype() const { return dtype_; }
  /// Throws unless there is a value for each element of `shape`.
  void ExpectToFill(const Dims& shape) const;
  /// The values as a tensor on the operator's device.
  Tensor OnDevice(Context& ctx, const Dims& shape) const;

 private:
  DataType dtype_;
  std::vector<double> reals_;
  std::vector<int64_t> integers_;
};

}  // namespace lodflow
