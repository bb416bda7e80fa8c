#include "compiler/cells/unit_graph.h"

#include <bit>

namespace lodflow::cells {

int UnitGraph::Add(const Node& node) {
  const auto [entry, fresh] = numbers_.emplace(node, size());
  if (fresh) nodes_.push_back(node);
  return entry->second;
}

int UnitGraph::Literal(double value) {
  return Add({Node::Kind::kArithmetic, Opcode::kConstant, {}, std::bit_cast<int64_t>(value)});
}

int UnitGraph::Compute(Opcode opcode, int a, int b, int c) {
  return Add({Node::Kind::kArithmetic, opcode, {a, b, c}});
}

int UnitGraph::Inline(const Expression& expression, std::span<const int> inputs) {
  std::vector<int> nodes;
  for (const auto& [opcode, at, constant, target] : expression.instructions()) {
    std::array<int, 3> operands = {};
    for (int k = 0; k < Expression::Arity(opcode); ++k) operands.at(k) = nodes[at.at(k)];
    if (opcode == Opcode::kInput) {
      nodes.push_back(inputs[at[0]]);
    } else {
      nodes.push_back(opcode == Opcode::kConstant
                          ? Literal(constant)
                          : Compute(opcode, operands[0], operands[1], operands[2]));
    }
  }
  return nodes[expression.results()[0]];
}

std::vector<int> UnitGraph::Mixed(Exchange exchange, int results) {
  const auto number = static_cast<int>(exchanges_.size());
  for (int k = 0; k < results; ++k)
    exchange.results.push_back(Add({Node::Kind::kMixed, {}, {number, k}}));
  return exchanges_.emplace_back(std::move(exchange)).results;
}

std::span<const int> UnitGraph::Sources(int node) const {
  const Node& at = nodes_[node];
  return at.kind == Node::Kind::kMixed ? exchanges_[at.operands[0]].operands : at.Operands();
}

std::vector<bool> UsedBy(const UnitGraph& graph, const Routine& routine) {
  std::vector<bool> used(graph.size());
  for (const Routine::Store& store : routine.stores) used[store.node] = true;
  for (const Routine::State& state : routine.states) used[state.next] = true;
  for (int node = graph.size() - 1; node >= 0; --node) {
    if (!used[node] || routine.saved.contains(node)) continue;
    for (const int source : graph.Sources(node)) used[source] = true;
  }
  return used;
}

}  // namespace lodflow::cells
