#pragma once

#include "framework/program.h"

namespace lodflow {

/// What becomes of the gradient and optimizer operators that a program came with.
enum class OwnBackward { kAdopt, kRemove };

/// A verified program as the passes and the planner take it. Its names are unique, it has no feed,
/// fetch or `recurrent` operators, and a plug-in's namesake of a built-in operator has a qualified
/// type (framework/registry.h).
ProgramDesc Canonicalize(ProgramDesc program, OwnBackward backward);

/// Throws if block 0 lacks a feed, or would overwrite it unread on the way to `results`. This comes
/// before the passes, which add variables and may remove the one operator that reads a feed.
void CheckFeeds(const ProgramDesc& working, const Names& feeds, const NameSet& results);

}  // namespace lodflow
