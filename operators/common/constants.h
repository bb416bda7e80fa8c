#pragma once

#include <cmath>
#include <limits>

#include "platform/data_type.h"

namespace lodflow {

/// A number from a program as an element. For an integer type it is rounded towards zero, and must
/// then fit.
template <class T>
T ConstantAs(double value) {
  if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
    using Limits = std::numeric_limits<T>;
    LODFLOW_CHECK(std::trunc(value) >= Limits::min() && value < std::ldexp(1.0, Limits::digits),
                  "{} does not fit in {}", value, kTypeOf<T>);
  }
  return Convert<T>(value);
}

}  // namespace lodflow
