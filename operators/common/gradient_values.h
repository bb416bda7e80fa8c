// Arithmetic on whole gradients, in which a missing one is zero.
#pragma once

#include "framework/context.h"

namespace lodflow {

/// `gradient` with the shape and LoD of `like`. The rows that it lacks, or all if it is null, are
/// zeros. If none are lacking, the result is a view.
LoDTensor Completed(Context& ctx, const LoDTensor* gradient, const LoDTensor& like);

/// Adds `term` to `total`. A total with no memory or no elements becomes a view of the term.
void Accumulate(Context& ctx, LoDTensor& total, const LoDTensor& term);

}  // namespace lodflow
