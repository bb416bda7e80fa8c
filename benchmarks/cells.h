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

}  // namespace lodflow::bench
