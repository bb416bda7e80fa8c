#pragma once

#include <functional>

#include "onnx/import/array.h"

namespace lodflow::onnx::importing {

struct LoopStep {
  Values carried;
  /// These are stacked along a new axis 0.
  Values outputs;
  /// Whether there is to be another step. Null is true.
  Value goes_on;
};

/// It is given the number of the step, and the carried values. It may be called more than once.
using LoopBody = std::function<LoopStep(const Value& step, const Values& carried)>;

/// A loop of at most `steps` steps, which starts if `starts`. Either may be null. Returns the last
/// carried values, and the stacked outputs.
LoopStep Repeat(const Value& steps, const Value& starts, const Values& first, const LoopBody& body);

/// A shape that fits either of two, which must have one rank, but that [1] may stand for a scalar.
Dims EitherShape(const Dims& a, const Dims& b);

}  // namespace lodflow::onnx::importing
