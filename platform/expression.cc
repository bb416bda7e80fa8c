#include "platform/expression.h"

#include <map>

#include "platform/error.h"

namespace lodflow {

struct Symbol::Node {
  Opcode opcode;
  std::vector<Symbol> operands;
  int input;
  double constant;
};

Symbol::Symbol(double constant)
    : node_(std::make_shared<Node>(Node{Opcode::kConstant, {}, 0, constant})) {}

Symbol::Symbol(Opcode opcode, std::vector<Symbol> operands)
    : node_(std::make_shared<Node>(Node{opcode, std::move(operands), 0, 0})) {}

Symbol::Symbol(const Symbol& other) = default;
Symbol& Symbol::operator=(const Symbol& other) = default;
Symbol::~Symbol() = default;

Symbol Symbol::Input(int index) {
  LODFLOW_CHECK(index >= 0 && index < Expression::kMostInputs, "a formula has no input {}", index);
  return Symbol(std::make_shared<Node>(Node{Opcode::kInput, {}, index, 0}));
}

Expression::Expression(const Symbol& result) {
  std::map<const Symbol::Node*, int> numbers;
  const auto number = [&](const auto& self, const Symbol::Node& node) -> int {
    if (const auto known = numbers.find(&node); known != numbers.end()) return known->second;
    Instruction instruction = {node.opcode, {node.input}, node.constant};
    for (size_t i = 0; i < node.operands.size(); ++i) {
      instruction.operands.at(i) = self(self, *node.operands[i].node_);
    }
    if (node.opcode == Opcode::kInput) inputs_ |= 1U << node.input;
    instructions_.push_back(instruction);
    return numbers[&node] = static_cast<int>(instructions_.size()) - 1;
  };
  number(number, *result.node_);
  LODFLOW_CHECK(instructions_.size() <= kMostInstructions,
                "a formula has {} steps, and the limit is {}", instructions_.size(),
                kMostInstructions);
}

}  // namespace lodflow
