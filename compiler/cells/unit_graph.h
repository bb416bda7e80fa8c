// A step, and its gradient, as what one unit computes.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "compiler/analysis/scalar_graph.h"
#include "operators/recurrent/engine/generated_cell.h"

namespace lodflow::cells {

using recurrent::CrossUnitOp;
using recurrent::Location;

/// Besides arithmetic, a unit has what the engine brings it. Those values are the graph's inputs.
class UnitGraph : public ScalarGraph {
 public:
  enum class Kind { kArithmetic, kLoad, kConstant, kState, kExchanged };

  /// A GEMM or a reduction, in which units need each other's values.
  struct Exchange {
    CrossUnitOp op;
    std::vector<int> operands;
    std::vector<int> results;
    int matrix = -1;
  };

  int Load(Location location) { return Input(Kind::kLoad, location.tensor, location.chunk); }
  int Constant(Location location) {
    return Input(Kind::kConstant, location.tensor, location.chunk);
  }
  /// The value with which a new state enters a step.
  int NewState() { return Input(Kind::kState, states_++, 0); }
  int Reduce(CrossUnitOp op, int operand) { return AddExchange({op, {operand}}, 1)[0]; }
  std::vector<int> Multiply(std::vector<int> operands, int matrix, int sums) {
    return AddExchange({CrossUnitOp::kGemm, std::move(operands), {}, matrix}, sums);
  }

  Kind KindOf(int node) const;
  /// Of a load or a constant.
  Location LocationOf(int node) const {
    return {(*this)[node].operands[1], (*this)[node].operands[2]};
  }
  const std::vector<Exchange>& exchanges() const { return exchanges_; }
  /// What a node is computed from, through an exchange too.
  std::span<const int> Sources(int node) const;

 private:
  // `a` and `b` are a Location, or the number of a state, or an exchange and one of its results.
  int Input(Kind kind, int a, int b) { return ScalarGraph::Input({static_cast<int>(kind), a, b}); }
  std::vector<int> AddExchange(Exchange exchange, int results);

  std::vector<Exchange> exchanges_;
  int states_ = 0;
};

/// What one direction, the step or its gradient, must compute of the graph.
struct Routine {
  struct Store {
    int node;
    Location location;
  };
  struct State {
    int old;
    int next;
    Location first;  ///< Where its first value is read; zeros if nowhere.
    Location last;   ///< Where its last value is written, if anywhere.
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
