#pragma once

#include "framework/registry.h"

namespace lodflow {

/// Appends a built-in operator, and returns the new variable that is its Out.
inline std::string AppendOp(BlockDesc& block, std::string_view type, std::vector<Slot> inputs,
                            OpDesc::Attributes attrs = {}) {
  // A pass may have removed some variables since the last call.
  size_t number = block.vars().size();
  while (block.FindVar(Format("@STEP@{}", number)) != nullptr) ++number;
  std::string out = block.AddVar({Format("@STEP@{}", number)}).name;
  block.ops.push_back({BuiltInType(type), std::move(inputs), {{"Out", {out}}}, std::move(attrs)});
  return out;
}

}  // namespace lodflow
