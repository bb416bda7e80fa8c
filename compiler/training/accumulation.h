// Gradient accumulation: one step from several batches, as if they were one.
//
// A loss takes the rows of a batch through sums, such as the two in loss = Σ x / Σ count. Each
// batch but the last adds to those sums, and to the gradient of the one that the parameters reach.
// The last batch is fed the totals, computes the whole loss, and weights the earlier gradient by
// ∂loss/∂sum. No total outlives the step, so a step that fails leaves none behind.
#pragma once

#include <map>

#include "framework/program.h"

namespace lodflow {

enum class Accumulation : uint8_t { kNone, kEarlierBatch, kLastBatch };

/// Whether a feed is a total of the earlier batches.
bool IsTotal(std::string_view feed);

struct Totals {
  /// What the next batch is fed, and the variable that holds it after this one.
  std::map<std::string, std::string> next;
  /// The whole loss, as a scalar.
  std::string loss;
  /// The total that the parameters reach.
  std::string differentiable;
  /// Its feed, if there has been an earlier batch.
  std::string earlier;
};

/// Rewrites the forward program. `fed` are the totals that the run is fed. Throws if the loss has
/// no such form.
Totals AccumulateLoss(ProgramDesc& program, const std::string& loss, const Names& trainable,
                      const NameSet& fed);

/// Adds the earlier batches' part to the gradient of each of the `trained` parameters.
void AccumulateGradients(ProgramDesc& program, const Names& trained, const NameSet& fed,
                         Accumulation accumulation, Totals& totals);

}  // namespace lodflow
