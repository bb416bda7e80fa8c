// Recurrent layers as a user writes them: a loop of primitive operators, with no annotation.
#pragma once

#include "api/builder.h"

namespace lodflow::bench {

/// What a layer of `width` units reads. The weights are laid out as `lstm` and `gru` take them.
struct LayerInputs {
  int64_t width;
  DataType real;
  Var x;
  Var input_weights;
  Var state_weights;
  Var bias;
};

/// Each returns the outputs of all steps.
Var PrimitiveLstm(Builder& b, const LayerInputs& in);
Var PrimitiveGru(Builder& b, const LayerInputs& in);
/// The gates are normalised together, and are in PyTorch's order.
Var NormalisedLstm(Builder& b, const LayerInputs& in, const Var& gain);

/// h = a h + (1 - a) v, where a row of `x` has the logits of a, and then v.
Var MinimalGru(Builder& b, const Var& x, int64_t width, DataType real);

struct SelectiveInputs {
  Dims dims;  ///< Of the state: channels, and the states of each.
  DataType real;
  Var u, delta, b, c, a;
};
/// Mamba's h = exp(Δ a) h + Δ u b and y = h · c, with Δ = softplus(delta).
Var SelectiveScan(Builder& b, const SelectiveInputs& in);

}  // namespace lodflow::bench
