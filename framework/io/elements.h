// A number from a user's file as an element of type T. Only a floating type may round it.
#pragma once

#include <cmath>

#include "platform/data_type.h"

namespace lodflow {

template <class T>
T ElementFrom(double real);

template <class T>
T ElementFrom(int64_t whole) {
  if constexpr (std::is_integral_v<T>) {
    LODFLOW_CHECK(static_cast<T>(whole) == whole, "{} does not fit in {}", whole, kTypeOf<T>);
    return static_cast<T>(whole);
  } else {
    return ElementFrom<T>(static_cast<double>(whole));
  }
}

template <class T>
T ElementFrom(double real) {
  if constexpr (std::is_integral_v<T>) {
    const bool is_large = std::isfinite(real) && std::abs(real) >= 0x1p53;
    LODFLOW_CHECK(std::trunc(real) == real && std::abs(real) < 0x1p53, "{} is not an exact {}{}",
                  real, kTypeOf<T>, is_large ? "; from 2^53 on, a float may have lost digits" : "");
    return ElementFrom<T>(static_cast<int64_t>(real));
  } else {
    const T element = Convert<T>(real);
    LODFLOW_CHECK(std::isinf(Convert<double>(element)) == std::isinf(real), "{} does not fit in {}",
                  real, kTypeOf<T>);
    return element;
  }
}

}  // namespace lodflow
