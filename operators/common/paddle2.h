// For operators whose meaning depends on the file that they came from; see framework/paddle2.h.
#pragma once

#include <algorithm>

#include "framework/context.h"
#include "framework/paddle2.h"

namespace lodflow {

inline int PaddleVersion(Operator& op) {
  return op.Attr(kPaddleVersion, 0, "The version to follow, as 2006002. A file gives its own.");
}

/// An input that may stand for a scalar with no axes.
class MaybeScalar {
 public:
  /// Never a scalar.
  MaybeScalar() = default;
  MaybeScalar(Operator& op, std::string_view slot) {
    const Names slots = op.Attr(kScalarInputs, Names(),
                                Format("With \"{}\" in it, the shape [1] there counts as no axes. "
                                       "A file of Paddle 2.5 or later gives it.",
                                       slot));
    declared_ = std::ranges::count(slots, slot) > 0;
  }

  /// The axes that the input has in Paddle.
  Dims AxesOf(const Dims& dims) const { return declared_ && MayEqual(dims, {1}) ? Dims() : dims; }

 private:
  bool declared_ = false;
};

}  // namespace lodflow
