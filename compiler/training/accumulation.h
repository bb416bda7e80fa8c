// Gradient accumulation: one step from several batches, as if they were one.
//
// A loss takes the rows of a batch through sums, such as the two in loss = Σ x / Σ count. Each
// batch adds to the totals of those sums and of the gradients, and the next is fed them. The last
// computes the whole loss, and takes the step. No other changes the model, so even running
// statistics are handed on as totals.
//
// The gradient of a sum that the parameters reach counts with the weight ∂loss/∂sum, which depends
// on all batches. With one such sum, the last batch applies that weight. With several, a forward
// pass over all batches first finds the weights.
#pragma once

#include <map>

#include "framework/program.h"

namespace lodflow {

/// The part that a run has in a step.
enum class Accumulation : uint8_t {
  kNone,
  /// In the pass that finds the weights: an earlier batch, and the last.
  kSums,
  kWeights,
  kEarlierBatch,
  kLastBatch,
};

inline bool Commits(Accumulation part) {
  return part == Accumulation::kNone || part == Accumulation::kLastBatch;
}

/// Whether a feed is a total of the earlier batches.
bool IsTotal(std::string_view feed);

struct Totals {
  Accumulation part = Accumulation::kNone;
  /// Those that the run is fed.
  NameSet fed;
  /// What the next batch is fed, and the variable that holds it after this one.
  std::map<std::string, std::string> next;
  /// The feeds for the sums that the parameters reach.
  Names differentiable;
  /// The whole loss, as a scalar.
  std::string loss;
};

/// Rewrites the forward program, and returns what to differentiate. Throws if the loss has no such
/// form.
std::string AccumulateLoss(ProgramDesc& program, const std::string& loss, const Names& trainable,
                           Totals& totals);

/// Adds the earlier batches' part to the gradient of each of the `trained` parameters. Each of the
/// `ranks` keeps totals of its own, which only the last batch sums.
void AccumulateGradients(ProgramDesc& program, const Names& trained, int ranks, Totals& totals);

}  // namespace lodflow
