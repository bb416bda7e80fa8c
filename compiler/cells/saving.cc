// Chooses the saved values: what the steps store for their gradient, and what both store for the
// gradients of the matrices. A value that a little arithmetic gives again is not stored, which is
// known as rematerialization.
#include <algorithm>

#include "compiler/cells/expand.h"

namespace lodflow::cells {
namespace {

using Kind = UnitGraph::Kind;
using recurrent::GeneratedCell;
using Part = GeneratedCell::Part;

// Where a routine stores these nodes side by side. If it does not yet, they go to `end`.
Location SideBySide(const std::vector<int>& nodes, Routine& routine, Location end, int& chunks) {
  for (auto run = routine.stores.begin(); routine.stores.end() - run >= std::ssize(nodes); ++run) {
    const auto same = [&](int node, const Routine::Store& store) {
      return node == store.node && store.location.tensor == run->location.tensor;
    };
    if (std::equal(nodes.begin(), nodes.end(), run, same)) return run->location;
  }
  for (const int node : nodes) routine.stores.push_back({node, {end.tensor, chunks++}});
  return end;
}

// For each node of the steps, whether the gradient's own nodes read it.
std::vector<bool> Borrowed(const Expansion& x) {
  Routine probe = x.backward;
  for (int node = 0; node < x.boundary; ++node) probe.saved[node] = {};
  return UsedBy(x.graph, probe);
}

// Whether plain arithmetic or a gate gives a node from what the gradient has anyway.
bool IsCheap(const UnitGraph& graph, int node, const std::vector<bool>& at_hand) {
  const UnitGraph::Node& at = graph[node];
  if (graph.KindOf(node) == Kind::kConstant || at.IsLiteral()) return true;
  const bool plain =
      at.opcode <= Opcode::kAbs && at.opcode != Opcode::kPow && at.opcode != Opcode::kDivide;
  const bool gate = at.opcode == Opcode::kTanh || at.opcode == Opcode::kSigmoid;
  return graph.KindOf(node) == Kind::kArithmetic && (plain || gate) &&
         std::ranges::all_of(at.Operands(), [&](int operand) { return at_hand[operand]; });
}

}  // namespace

GeneratedCell BuildCell(Expansion expansion, bool narrow_gates) {
  Expansion& x = expansion;
  GeneratedCell& cell = x.cell;
  // The outputs are the user's, who need not keep them.
  Routine kept;
  const auto keep = [&](const std::vector<int>& nodes) {
    return SideBySide(nodes, kept, cell.At(Part::kSaved, 0, cell.saved), cell.saved);
  };
  for (const Expansion::Matrix& matrix : x.matrices) {
    GeneratedCell::Matrix& made = cell.matrices.emplace_back();
    made.operands = static_cast<int>(matrix.operands.size());
    made.sums = matrix.sums;
    made.transposed = matrix.transposed;
    if (matrix.gradients.empty()) continue;
    made.left = keep(matrix.operands);
    made.right =
        SideBySide(matrix.gradients, x.backward, cell.At(Part::kTerms, 0, cell.terms), cell.terms);
  }

  std::vector<bool> at_hand(x.graph.size());
  for (const Routine::Store& store : kept.stores) at_hand[store.node] = true;
  const std::vector<bool> borrowed = Borrowed(x);
  for (int node = 0; node < x.boundary; ++node) {
    const bool cheap = at_hand[node] || IsCheap(x.graph, node, at_hand);
    if (borrowed[node] && !cheap && x.graph.KindOf(node) != Kind::kLoad) keep({node});
    at_hand[node] = cheap || borrowed[node];
  }
  for (const Routine::Store& store : kept.stores) {
    x.forward.stores.push_back(store);
    x.backward.saved[store.node] = store.location;
  }
  cell.forward = Schedule(x.graph, x.forward);
  cell.backward = Schedule(x.graph, x.backward);
  RecycleInput(cell, narrow_gates);
  return std::move(cell);
}

}  // namespace lodflow::cells
