// A loop along sequences, which runs as lodflow's own loops do. The sequences are ranked, longest
// first, and a step has a row for each one that still runs. So a step sees no padding, and may do
// anything with its rows.
#pragma once

#include "onnx/export/value.h"

namespace lodflow::onnx::exporting {

struct Step {
  /// A scalar, from 0.
  Wire number;
  /// Which sequence of the batch each row belongs to.
  Wire sequences;
  Names inputs;
  Names states;
};

/// The sequences from the longest to the shortest. Ties keep their order.
Wire Ranking(Emitter& g, WireView lengths);

/// `inputs` have a row for each step of each sequence, and so have the results. `states` have a row
/// for each sequence, in the order of the Ranking. `step` returns the next states, and then its
/// outputs.
Names StepThrough(Emitter& g, WireView lengths, const Names& inputs,
                  const std::vector<Emitter::State>& states,
                  const std::function<Names(const Step&)>& step);

}  // namespace lodflow::onnx::exporting
