// Reverse-mode automatic differentiation of a ScalarGraph. Each value records how to pass its
// gradient on, and the record is then played backwards, which adds the gradient's nodes to the same
// graph. framework/autodiff/ does the like for whole programs.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "compiler/analysis/scalar_graph.h"
#include "operators/math/formulas.h"

namespace lodflow {

class GradientTape {
 public:
  /// Two values may be one node and still have different gradients, as x and stop_gradient(x) do.
  struct Value {
    int node;
    int number;
  };

  explicit GradientTape(ScalarGraph& graph) : graph_(graph) {}

  /// A value that collects a gradient, and passes it to nothing.
  Value Leaf(int node) { return {node, values_++}; }
  /// An elementwise operator's result. `formulas` must last until Backpropagate has run.
  Value Apply(const Formulas& formulas, const std::vector<Value>& operands);
  /// A value with a rule of its own. `backward` is given its gradient, if it gets one.
  Value Custom(int node, const std::function<void(int gradient)>& backward);
  /// Records the rule of an operation with several results, each of which is a Leaf.
  void Record(std::function<void()> backward) { rules_.push_back(std::move(backward)); }

  void AddGradient(Value value, int term);
  /// Passes on the gradients that have been added so far.
  void Backpropagate();
  bool HasGradient(Value value) const { return gradients_.contains(value.number); }
  /// Zero if it has none.
  int GradientOf(Value value);

 private:
  ScalarGraph& graph_;
  std::vector<std::function<void()>> rules_;
  std::map<int, int> gradients_;
  int values_ = 0;
};

}  // namespace lodflow
