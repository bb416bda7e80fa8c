// Converts elements to another type, on either device.
#pragma once

#include <cmath>
#include <limits>

#include "platform/data_type.h"
#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

// C++ leaves a float that is beyond an integer type undefined. This gives what x86 does, and so
// what Fluid does there.
template <class To, class From>
LODFLOW_DEVICE To Converted(From value) {
  if constexpr (std::is_integral_v<To> && !std::is_same_v<To, bool> && !std::is_integral_v<From>) {
    using Real = std::conditional_t<std::is_class_v<From>, float, From>;
    using Whole = std::conditional_t<sizeof(To) == 8, int64_t, int32_t>;
    constexpr auto kLowest = static_cast<Real>(std::numeric_limits<Whole>::min());
    const auto real = static_cast<Real>(value);
    return static_cast<To>(static_cast<Whole>(std::abs(real) < -kLowest ? real : kLowest));
  } else {
    return Convert<To>(value);
  }
}

template <class From, class To>
void ConvertAll(DeviceContext& device, const From* from, To* to, int64_t count) {
  ForEach(
      device, count, LODFLOW_LAMBDA(int64_t i) { to[i] = Converted<To>(from[i]); });
}

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
