#pragma once

#include "api/builder.h"

namespace lodflow {

/// The mean of -log softmax(scores)[label] over the rows whose label is not `ignore_index`. It is 0
/// if all are ignored. The classes are on the last axis of the scores, which the labels lack or
/// have with the size 1.
Var CrossEntropy(Builder& builder, const Var& scores, const Var& labels, int ignore_index = -100);

}  // namespace lodflow
