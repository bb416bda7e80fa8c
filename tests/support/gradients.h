#pragma once

#include <string>

#include "api/model.h"

namespace lodflow::test {

/// The gradients of the sum of `loss` for each of `variables`, under their gradients' names, by
/// central differences on the CPU. The feeds are float64.
Batch FiniteDifferences(const ProgramDesc& program, const Batch& feeds, const std::string& loss,
                        const Names& variables);

/// The names of the float64 feeds.
Names RealFeeds(const Batch& feeds);
Names NamesOf(const Batch& batch);
/// Float64 tensors become `real`.
Batch WithReal(DataType real, Batch batch);

}  // namespace lodflow::test
