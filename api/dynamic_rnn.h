// h = tanh(x + h · w) along each sequence of x:
//
//   const Names outputs = DynamicRnn(b, {x}, [&](RnnStep& step) {
//     const Var h = step.Memory({8}, 0.0);
//     const Var sum = b.Op("sum", {{"X", Names{step.Input(0), b.Op("mul", {{"X", h}, {"Y",
//     w}})}}}); const Var next = b.Op("tanh", {{"X", sum}}); step.Update(h, next);
//     step.Output(next);
//   });
#pragma once

#include <functional>
#include <map>

#include "api/builder.h"

namespace lodflow {

/// One step of a dynamic RNN. Every tensor in it has an item for each sequence that is still
/// running, longest sequence first. What comes from outside is given in the caller's own order.
class RnnStep {
 public:
  /// This step's elements of the step input with that position.
  Var Input(int index) const;
  /// A tensor with an item for each sequence, which is the same at every step.
  Var StaticInput(const Var& tensor);

  /// A state that starts as `initial`, which has an item for each sequence.
  Var Memory(const Var& initial);
  /// A state of one row for each sequence, of shape `row`, that starts as a constant.
  Var Memory(const Dims& row, double value, DataType dtype = DataType::kFloat32);
  /// Sets what `memory` holds at the next step. Each memory needs one.
  void Update(const Var& memory, const Var& next);

  /// Collects a value from every step.
  void Output(const Var& value);

 private:
  friend Names DynamicRnn(Builder& builder, const Names& inputs,
                          const std::function<void(RnnStep&)>& body);
  struct State {
    Var array;
    Var next;
  };

  RnnStep(Builder& builder, const Names& inputs);
  Var Zero();
  Var Shrunk(const Var& tensor);
  Var Ranked(const Var& tensor);
  Var MemoryFrom(const std::function<Var()>& make_initial);
  void Run(const std::function<void(RnnStep&)>& body);

  Builder& b_;
  Var table_;
  Var step_;
  Var zero_;
  Var length_;
  Var running_;
  Names input_arrays_;
  Names inputs_;
  Names output_arrays_;
  std::map<Var, State> memories_;
};

/// Runs `body` along the sequences of `inputs`, which must all have the same LoD. Returns the
/// step's outputs, as sequences with that LoD.
Names DynamicRnn(Builder& builder, const Names& inputs, const std::function<void(RnnStep&)>& body);

}  // namespace lodflow
