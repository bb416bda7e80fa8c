// ONNX's LSTM, GRU and RNN, on rows and lengths.
#pragma once

#include "onnx/export/value.h"

namespace lodflow::onnx::exporting {

/// One direction of one layer, with G gates of width D.
struct Cell {
  std::string_view type;
  int64_t width;
  /// For each of ONNX's gates, its place in the weights and biases below.
  Integers gates;
  bool reverse = false;
  Attributes attributes;

  /// [G × D, the input's width] and [G × D, D].
  Wire input_weight;
  Wire weight;
  /// [G × D] each, or both empty.
  Wire input_bias;
  Wire bias;
  /// An LSTM's, if any: [3 × D], for the input, forget and output gates.
  Wire peepholes;
  /// The first h and an LSTM's c: [N, D], or empty for zeros.
  Names firsts;
};

struct CellResults {
  /// [T, D]
  Wire output;
  /// [N, D], for each of `firsts`.
  Names lasts;
};

CellResults RunCell(Emitter& g, const Cell& cell, WireView x, WireView lengths, DataType dtype);

}  // namespace lodflow::onnx::exporting
