#pragma once

#include <algorithm>

#include "framework/program.h"

namespace lodflow {

/// The attribute that OpDesc::Where prefers. A gradient operator inherits it with the others.
/// Passes set it, and so does a front end, to name the node of the user's own graph.
inline constexpr std::string_view kStandsFor = "@STANDS_FOR@";

/// Whether a front end translated the program, which no pass has yet seen, from another format.
inline bool IsImported(const ProgramDesc& program) {
  return std::ranges::any_of(program.blocks[0].ops,
                             [](const OpDesc& op) { return op.FindAttr(kStandsFor) != nullptr; });
}

/// For a pass that makes one operator of two: messages about it will name the user's own.
inline void NameAfter(OpDesc& merged, const OpDesc& first, const OpDesc& second) {
  merged.SetAttr(kStandsFor, Format("{} and {}", first.Where(), second.Where()));
}

}  // namespace lodflow
