// The arithmetic on one element, put together from the formulas of several operators. Both a fused
// elementwise operator and a cell are built on it.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "platform/expression.h"

namespace lodflow {

/// Nodes are numbered so that operands come first. Equal nodes are one (hash consing), which
/// eliminates common subexpressions, such as the `exp` in both a value and its derivative.
class ScalarGraph {
 public:
  struct Node {
    std::span<const int> Operands() const {
      return std::span(operands).first(Expression::Arity(opcode));
    }
    bool IsLiteral() const { return opcode == Opcode::kConstant; }
    auto operator<=>(const Node&) const = default;

    Opcode opcode;
    /// Earlier nodes, or the key of an input.
    std::array<int, 3> operands = {};
    int64_t literal_bits = 0;
  };

  /// A value from outside the graph. What the key means is up to the caller.
  int Input(std::array<int, 3> key) { return Add({Opcode::kInput, key}); }
  int Literal(double value);
  int Compute(Opcode opcode, int a, int b = 0, int c = 0) { return Add({opcode, {a, b, c}}); }
  /// The first result of an expression of these nodes.
  int Inline(const Expression& expression, std::span<const int> inputs);

  /// The formula of a node, down to the nodes in `known`, which must have each input on the way.
  /// The nodes in between are added to it, so that later formulas share them.
  Symbol SymbolOf(int node, std::map<int, Symbol>& known) const;

  int size() const { return static_cast<int>(nodes_.size()); }
  const Node& operator[](int node) const { return nodes_[node]; }

 private:
  int Add(const Node& node);

  std::vector<Node> nodes_;
  std::map<Node, int> numbers_;
};

}  // namespace lodflow
