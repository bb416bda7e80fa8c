#pragma once

#include "onnx/export/emitter.h"

namespace lodflow::onnx::exporting {

/// One level of a LoD.
struct Sequences {
  /// int64 [N]. Empty for a tensor with no LoD.
  Wire lengths;
  /// The padded input that they came from, if any. An output is padded to the same size.
  Wire input;
};

/// What stands for a variable in the graph. It has the shape that the variable has in a run.
struct Value {
  operator WireView() const { return name; }  // NOLINT(google-explicit-constructor)
  bool has_sequences() const { return !sequences.lengths.empty(); }
  int rank() const { return dims.rank(); }

  Wire name;
  DataType dtype = DataType::kFloat32;
  Dims dims;
  Sequences sequences;
};

/// The same elements in another shape. If several of its sizes are unknown, it may differ from the
/// old one only in axes of size 1.
Wire Reshaped(Emitter& g, const Value& x, const Dims& dims);

/// Where, for any element type.
Wire Choose(Emitter& g, WireView condition, WireView yes, WireView no, DataType dtype);

/// ONNX's name for sigmoid, tanh or relu.
std::string ActivationName(std::string activation);
/// Applies one of those, or the identity.
Wire Activated(Emitter& g, const std::string& activation, WireView x);

/// ONNX has the channels on axis 1, whereas the layout "NHWC" has them last.
class Channels {
 public:
  Channels(std::string_view layout, int rank) : last_(layout == "NHWC" && rank > 2), rank_(rank) {}

  Wire ToFirst(Emitter& g, WireView x) const;
  Wire Back(Emitter& g, WireView x) const;
  /// The sizes on the axes that are neither the batch nor the channels.
  Integers Extent(const Dims& dims) const;

 private:
  bool last_;
  int rank_;
};

/// [first, last)
Integers AxesBetween(int64_t first, int64_t last);

}  // namespace lodflow::onnx::exporting
