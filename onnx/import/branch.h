#pragma once

#include <functional>

#include "onnx/import/array.h"

namespace lodflow::onnx::importing {

/// What runs if a condition holds, as a block of its own.
class Branch {
 public:
  /// `body` may be called more than once.
  Branch(Value condition, std::function<Values()> body);

  /// Whether both can run, and some of their results differ in rank.
  bool DiffersInRankFrom(const Branch& other) const;
  int64_t TotalRank() const;

  /// The results of whichever of two runs. One that cannot be translated may just not fit the
  /// shapes that the model is meant for, so it is an error only in a run that takes it. Results
  /// that differ in rank are good only for outputs of the model.
  static Values Either(const Branch& yes, const Branch& no);

 private:
  Values Alone(const std::string& error_of_other) const;
  void RunInto(const Values& variables) const;

  Value condition_;
  std::function<Values()> body_;
  Attribute block_;
  Values results_;
  std::string error_;
};

}  // namespace lodflow::onnx::importing
