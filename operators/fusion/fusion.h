// What `@fused` computes: a group of elementwise operators, as one formula.
#pragma once

#include <span>
#include <vector>

#include "framework/dims.h"
#include "operators/math/broadcast.h"
#include "platform/expression.h"
#include "platform/memory/pooled.h"

namespace lodflow {

/// Values are numbered: the operands first, and then the result of each member. The last is Out.
struct Fusion {
  /// One of the operators, as far as shapes go.
  struct Member {
    int x;
    int y;  ///< -1 if it has none.
    int axis;
  };

  /// For the attribute `code`. No words, as when only a schema is wanted, decode to an empty group.
  std::vector<int64_t> Encoded() const;
  static Fusion Decode(std::span<const int64_t> words);

  /// Given the operands' shapes, adds those of the other values.
  void AddShapes(PooledVector<Dims>& shapes) const;
  /// How each operand is stretched to Out, given their shapes.
  PooledVector<Broadcast> Broadcasts(PooledVector<Dims> shapes) const;

  /// `gradients`, with only the work that those of the operands `wanted` need.
  Expression GradientsOf(const std::vector<int>& wanted) const;

  int operands = 0;
  std::vector<Member> members;
  Expression value{Symbol(0.0)};
  /// From the operands and then the gradient of Out: the gradient of each, before it is summed
  /// back.
  Expression gradients{Symbol(0.0)};
};

}  // namespace lodflow
