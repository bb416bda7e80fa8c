#pragma once

#include <string>
#include <string_view>

#include "framework/program.h"

namespace lodflow {

/// The one of `known` that `name` is most likely a slip for, or "" if none is near.
std::string NearestName(std::string_view name, const Names& known);

/// "; did you mean 'words'?", or "".
std::string Suggestion(std::string_view name, const Names& known);
/// The same, among the variables of a block.
std::string Suggestion(std::string_view name, const BlockDesc& block);

}  // namespace lodflow
