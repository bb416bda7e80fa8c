// Gradient accumulation: one step from several micro-batches, as if they were one batch.
//
// Each micro-batch adds to the totals of the loss's sums (loss_sums.h) and of the gradients, and
// the next is fed them. The last computes the whole loss, and takes the step. No other changes the
// model, so even running statistics are handed on as totals.
//
// The gradient of a sum that the parameters reach is scaled by its cotangent, ∂loss/∂sum, which
// depends on all micro-batches. With one such sum, the last micro-batch applies that factor. With
// several, a forward pass over all micro-batches first finds the cotangents.
#pragma once

#include <map>

#include "framework/optimizer.h"
#include "framework/program.h"

namespace lodflow {

/// The part that a run has in a step.
enum class Accumulation : uint8_t {
  kNone,
  /// In the pass that finds the cotangents: an earlier micro-batch, and the last.
  kSums,
  kCotangents,
  /// In the pass that finds the gradients.
  kEarlier,
  kLast,
};

inline bool Commits(Accumulation part) {
  return part == Accumulation::kNone || part == Accumulation::kLast;
}

/// Whether a feed is a total of the earlier micro-batches.
bool IsTotal(std::string_view feed);

struct Totals {
  Accumulation part = Accumulation::kNone;
  /// Those that the run is fed.
  NameSet fed;
  /// What the next micro-batch is fed, and the variable that holds it after this one.
  std::map<std::string, std::string> next;
  /// The feeds for the sums that the parameters reach.
  Names differentiable;
  /// The user's feeds that the loss reads outside its sums, in which micro-batches must not differ.
  NameSet constants;
  /// The whole loss, as a scalar.
  std::string loss;
};

/// Rewrites the forward program, and returns what to differentiate. Throws if the loss cannot be
/// added up.
std::string AccumulateLoss(ProgramDesc& program, const std::string& loss, const Names& feeds,
                           const Optimizer& optimizer, Totals& totals);

/// Adds the earlier micro-batches' part to the gradient of each of the `trained` parameters. Each
/// of the `ranks` keeps totals of its own, which only the last micro-batch sums.
void AccumulateGradients(ProgramDesc& program, const Names& trained, int ranks, Totals& totals);

}  // namespace lodflow
