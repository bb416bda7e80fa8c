#include "compiler/analysis/scalar_graph.h"

#include <bit>

namespace lodflow {

int ScalarGraph::Add(const Node& node) {
  const auto [entry, fresh] = numbers_.emplace(node, size());
  if (fresh) nodes_.push_back(node);
  return entry->second;
}

int ScalarGraph::Literal(double value) {
  return Add({Opcode::kConstant, {}, std::bit_cast<int64_t>(value)});
}

int ScalarGraph::Inline(const Expression& expression, std::span<const int> inputs) {
  std::vector<int> nodes;
  for (const auto& [opcode, at, constant, target] : expression.instructions()) {
    Node node = {opcode};
    for (int k = 0; k < Expression::Arity(opcode); ++k) node.operands.at(k) = nodes[at.at(k)];
    if (opcode == Opcode::kInput) {
      nodes.push_back(inputs[at[0]]);
    } else {
      nodes.push_back(node.IsLiteral() ? Literal(constant) : Add(node));
    }
  }
  return nodes[expression.results()[0]];
}

Symbol ScalarGraph::SymbolOf(int node, std::map<int, Symbol>& known) const {
  const Node& at = nodes_[node];
  if (known.contains(node) || at.opcode == Opcode::kInput) return known.at(node);
  std::vector<Symbol> operands;
  for (const int operand : at.Operands()) operands.push_back(SymbolOf(operand, known));
  const Symbol symbol =
      at.IsLiteral() ? Symbol(std::bit_cast<double>(at.literal_bits)) : Symbol(at.opcode, operands);
  return known.emplace(node, symbol).first->second;
}

}  // namespace lodflow
