#pragma once

#include "compiler/analysis/rows.h"

namespace lodflow {

/// Whether the operator's results for a batch are its results for any shards of it, one after
/// another. False if that is not known.
bool IsBatchSeparable(const OpDesc& op, const Operands& operands);

}  // namespace lodflow
