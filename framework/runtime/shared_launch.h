#pragma once

#include <string_view>

namespace lodflow {

/// An attribute that a pass gives to internal operators. Neighbours of one type that have it do not
/// depend on each other, and run inside one GroupedLaunch.
inline constexpr std::string_view kSharesLaunch = "@SHARES_LAUNCH@";

}  // namespace lodflow
