// An operator states only how it treats a batch on axis 0. But the final states of a recurrent
// layer are [layers, sequences, width], and a transpose can put a batch anywhere. If a tensor of
// the batch has just one axis of open size, then that is the batch axis, and shapes show where it
// goes.
#pragma once

#include "compiler/analysis/properties.h"

namespace lodflow {

/// Whether the results for some batches, joined along their open axis, are those for the joined
/// batch. A reshape counts even if it regroups the rows, since it fails where it cannot.
bool IsSeparableAlongOpenAxis(const OpDesc& op, const Properties::ShapeOf& shape_of,
                              const Properties::Predicate& is_batch);

}  // namespace lodflow
