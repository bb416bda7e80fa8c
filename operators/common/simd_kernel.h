#pragma once

#include <type_traits>

#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// Whether a kernel for T can be left to the routines of platform/cpu/.
template <class T>
inline constexpr bool kHasSimd = !kOnGpu && std::is_same_v<T, float>;

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
