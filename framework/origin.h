#pragma once

#include "framework/program.h"

namespace lodflow {

/// The attribute that OpDesc::Where prefers. A gradient operator inherits it with the others.
inline constexpr std::string_view kStandsFor = "@STANDS_FOR@";

/// For a pass that makes one operator of two: messages about it will name the user's own.
inline void NameAfter(OpDesc& merged, const OpDesc& first, const OpDesc& second) {
  merged.SetAttr(kStandsFor, Format("{} and {}", first.Where(), second.Where()));
}

}  // namespace lodflow
