#include "compiler/analysis/gradient_tape.h"

#include <algorithm>

namespace lodflow {

GradientTape::Value GradientTape::Apply(const Formulas& formulas,
                                        const std::vector<Value>& operands) {
  std::vector<int> nodes(operands.size());
  std::ranges::transform(operands, nodes.begin(), &Value::node);
  nodes.push_back(graph_.Inline(formulas.value, nodes));
  return Custom(nodes.back(), [this, &formulas, operands, nodes](int gradient) {
    std::vector<int> inputs = nodes;
    inputs.push_back(gradient);
    for (size_t k = 0; k < formulas.derivatives.size(); ++k) {
      AddGradient(operands[k], graph_.Inline(formulas.derivatives[k], inputs));
    }
  });
}

GradientTape::Value GradientTape::Custom(int node, const std::function<void(int)>& backward) {
  const Value value = Leaf(node);
  Record([this, value, backward] {
    if (HasGradient(value)) backward(GradientOf(value));
  });
  return value;
}

void GradientTape::AddGradient(Value value, int term) {
  const auto [entry, first] = gradients_.emplace(value.number, term);
  if (!first) entry->second = graph_.Compute(Opcode::kAdd, entry->second, term);
}

void GradientTape::Backpropagate() {
  std::for_each(rules_.rbegin(), rules_.rend(), [](const auto& rule) { rule(); });
}

int GradientTape::GradientOf(Value value) {
  return HasGradient(value) ? gradients_.at(value.number) : graph_.Literal(0);
}

}  // namespace lodflow
