#pragma once

#include <optional>

#include "framework/program.h"
#include "operators/math/formulas.h"

namespace lodflow {

/// What an elementwise operator computes from its X, or its X and Y. `derivatives` is empty only if
/// its result is a constant as far as gradients go. Nothing if the operator or its gradient may do
/// anything else, as when an input overrides an attribute.
std::optional<Formulas> FormulasOf(const OpDesc& op);

}  // namespace lodflow
