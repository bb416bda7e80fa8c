// A decomposition writes an operator in terms of simpler ones, for a compiler or an exporter that
// knows only those. It is written like a gradient maker:
//
//   void Decompose(Context& ctx, Decomposer& d) const override {
//     const std::string gate = d.Apply("sigmoid", {d.Input(x)});
//     d.SetOutput(out, d.Apply("elementwise_mul", {d.Input(x), gate}));
//   }
//
// The new operators must give the same values, shapes and gradients. They may pass on a LoD that
// the operator drops.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "framework/operator.h"

namespace lodflow {

/// Operators that read the inputs of the original one, and write its wanted outputs.
struct Decomposition {
  Ops ops;
  /// The variables between them, of which each is written once.
  BlockDesc temporaries;
};

class Decomposer {
 public:
  Decomposer(const Operator& op, const Context& ctx) : op_(op), ctx_(ctx) {}

  const std::string& Input(InputSlot slot) const { return op_.arguments()[slot.first].name; }

  /// Adds an operator whose inputs are X, or X and Y, and returns its Out. Here and in Add, a type
  /// means the built-in operator if there is one.
  std::string Apply(std::string_view type, const Names& operands, OpDesc::Attributes attrs = {});
  /// Adds an operator with any inputs, and returns the `count` variables of its Out.
  Names Add(std::string_view type, std::vector<Slot> inputs, OpDesc::Attributes attrs = {},
            int count = 1);
  /// A constant of the shape [1].
  std::string Scalar(DataType dtype, double value);
  /// Makes a result of Apply or Add a constant as far as gradients go, and returns it.
  std::string StopGradient(const std::string& value);

  /// Does nothing if the output is unwanted.
  void SetOutput(OutputSlot slot, const std::string& value);

  const Decomposition& result() const { return result_; }

 private:
  const Operator& op_;
  const Context& ctx_;
  Decomposition result_;
};

}  // namespace lodflow
