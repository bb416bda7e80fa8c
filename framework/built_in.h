#pragma once

#include <string_view>

namespace lodflow {

/// Whether the name means lodflow's own operator. A user's operator of that name takes its place,
/// so that a new built-in one breaks no plug-in. A pass must ask before it relies on what a name
/// means.
bool IsBuiltIn(std::string_view type);

/// Whether it is one of the operators that only passes emit (operators/common/internal.h).
bool IsInternal(std::string_view type);

}  // namespace lodflow
