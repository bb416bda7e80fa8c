// How the compiler learns what an elementwise operator computes, a plug-in's included.
#pragma once

#include <optional>
#include <typeinfo>
#include <vector>

#include "platform/expression.h"

namespace lodflow {

struct Formulas {
  /// Of the operands.
  Expression value;
  /// The gradient of each operand, from the operands, the value and its gradient. None if unknown.
  std::vector<Expression> derivatives;
  /// The operator that these describe. One derived from it may compute something else.
  const std::type_info* described = nullptr;
};

class HasFormulas {
 public:
  virtual ~HasFormulas() = default;
  virtual std::optional<Formulas> formulas() const = 0;
};

}  // namespace lodflow
