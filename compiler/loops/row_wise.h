#pragma once

#include "compiler/loops/loop_context.h"

namespace lodflow {

/// Whether row i of each result comes from row i of those inputs that are not loop-invariant, and
/// from no other of their rows. Such an operator gives the same on all steps at once.
bool IsRowWise(const LoopContext& loop, const OpDesc& op);

}  // namespace lodflow
