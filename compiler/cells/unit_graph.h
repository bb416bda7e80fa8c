// A step, and its gradient, as what one unit computes.
#pragma once

#include <array>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "operators/recurrent/engine/generated_cell.h"
#include "platform/expression.h"

namespace lodflow::cells {

using recurrent::CrossUnitOp;
using recurrent::Location;

/// Nodes are numbered so that operands come first. Equal nodes are one.
class UnitGraph {
 public:
  struct Node {
    enum class Kind { kArithmetic, kLoad, kConstant, kState, kMixed };

    Location site() const { return {operands[0], operands[1]}; }
    std::span<const int> Operands() const {
      return std::span(operands).first(kind == Kind::kArithmetic ? Expression::Arity(opcode) : 0);
    }
    bool IsLiteral() const { return kind == Kind::kArithmetic && opcode == Opcode::kConstant; }
    auto Key() const { return std::tie(kind, opcode, operands, literal_bits); }
    bool operator<(const Node& other) const { return Key() < other.Key(); }

    Kind kind;
    Opcode opcode = Opcode::kInput;
    /// Earlier nodes; or a Location; or the number of a state; or an exchange and one of its
    /// results.
    std::array<int, 3> operands = {};
    int64_t literal_bits = 0;
  };

  /// Where units need each other's values.
  struct Exchange {
    CrossUnitOp mix;
    std::vector<int> operands;
    std::vector<int> results;
    int matrix = -1;
  };

  int Literal(double value);
  int Compute(Opcode opcode, int a, int b = 0, int c = 0);
  /// The first result of an expression of these nodes.
  int Inline(const Expression& expression, std::span<const int> inputs);
  int Load(Location site) { return Add({Node::Kind::kLoad, {}, {site.tensor, site.block}}); }
  int Constant(Location site) {
    return Add({Node::Kind::kConstant, {}, {site.tensor, site.block}});
  }
  /// The value with which a new state enters a step.
  int NewState() { return Add({Node::Kind::kState, {}, {states_++}}); }
  int Reduce(CrossUnitOp mix, int operand) { return Mixed({mix, {operand}}, 1)[0]; }
  std::vector<int> Multiply(std::vector<int> operands, int matrix, int sums) {
    return Mixed({CrossUnitOp::kProduct, std::move(operands), {}, matrix}, sums);
  }

  int size() const { return static_cast<int>(nodes_.size()); }
  const Node& operator[](int node) const { return nodes_[node]; }
  const std::vector<Exchange>& exchanges() const { return exchanges_; }
  /// What a node is computed from, through an exchange too.
  std::span<const int> Sources(int node) const;

 private:
  int Add(const Node& node);
  std::vector<int> Mixed(Exchange exchange, int results);

  std::vector<Node> nodes_;
  std::map<Node, int> numbers_;
  std::vector<Exchange> exchanges_;
  int states_ = 0;
};

/// What one direction wants of the graph.
struct Routine {
  struct Store {
    int node;
    Location site;
  };
  struct State {
    int old;
    int next;
    Location first;
    Location last;
  };

  std::vector<Store> stores;
  std::vector<State> states;
  /// Nodes that are not computed again, but read from here.
  std::map<int, Location> saved;
};

/// For each node, whether the routine uses it.
std::vector<bool> UsedBy(const UnitGraph& graph, const Routine& routine);

/// Orders the routine's work into stages. Throws an Obstacle if the engine has no room for them.
recurrent::GeneratedCell::Direction Schedule(const UnitGraph& graph, const Routine& routine);

}  // namespace lodflow::cells
