#pragma once

#include <optional>

#include "framework/program.h"

namespace lodflow {

/// The number that one of lodflow's `fill_` operators writes, before it is converted to the
/// result's type. Nothing for any other operator, or if an input gives the number.
std::optional<double> FilledValue(const OpDesc& op);

}  // namespace lodflow
