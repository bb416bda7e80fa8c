// An operator that pairs the rows of two inputs needs their sequences to line up.
//
//   [[a, b], [c]]     lines up with   [[[a], [b]], [[c]]]   and   [[[a, b], [c]]]
//                     but not with    [[a], [b, c]]
#pragma once

#include <optional>
#include <string>

#include "framework/lod.h"

namespace lodflow {

/// Nothing, if each level of the shallower LoD cuts the rows as a level of the other does. Else
/// where they differ, as in "sequence 0 has the length 2 in the first and 1 in the second".
std::optional<std::string> Misalignment(const LoD& first, const LoD& second);

/// The error for two inputs of these names.
[[noreturn]] void FailToLineUp(std::string_view first, std::string_view second,
                               std::string_view misalignment);

}  // namespace lodflow
