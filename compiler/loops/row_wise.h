#pragma once

#include "compiler/analysis/properties.h"
#include "compiler/loops/loop_context.h"

namespace lodflow {

/// For an operator of the step. An output that nothing reads is unwanted.
Properties PropertiesIn(const LoopContext& loop, const OpDesc& op);

/// Whether row i of each result comes from row i of those inputs that are not loop-invariant, and
/// from no other of their rows. Such an operator gives the same on all steps at once.
bool IsRowWise(const LoopContext& loop, const OpDesc& op);

}  // namespace lodflow
