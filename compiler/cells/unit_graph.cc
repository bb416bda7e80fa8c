#include "compiler/cells/unit_graph.h"

namespace lodflow::cells {

std::vector<int> UnitGraph::AddExchange(Exchange exchange, int results) {
  const auto number = static_cast<int>(exchanges_.size());
  for (int k = 0; k < results; ++k) exchange.results.push_back(Input(Kind::kExchanged, number, k));
  return exchanges_.emplace_back(std::move(exchange)).results;
}

UnitGraph::Kind UnitGraph::KindOf(int node) const {
  const Node& at = (*this)[node];
  return at.opcode == Opcode::kInput ? static_cast<Kind>(at.operands[0]) : Kind::kArithmetic;
}

std::span<const int> UnitGraph::Sources(int node) const {
  const Node& at = (*this)[node];
  return KindOf(node) == Kind::kExchanged ? exchanges_[at.operands[1]].operands : at.Operands();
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
