#include "platform/expression.h"

#include <algorithm>
#include <map>

#include "platform/cpu/simd.h"
#include "platform/error.h"

namespace lodflow {

namespace {

double Apply(Opcode opcode, double a, double b, double c, double constant) {
  // clang-format off
  switch (opcode) {
    case Opcode::kAdd: return a + b;
    case Opcode::kSubtract: return a - b;
    case Opcode::kMultiply: return a * b;
    case Opcode::kMultiplyNoNan: return MultiplyNoNan(a, b);
    case Opcode::kDivide: return a / b;
    case Opcode::kMax: return Max(a, b);
    case Opcode::kMin: return Min(a, b);
    case Opcode::kPow: return Pow(a, b);
    case Opcode::kLess: return a < b ? 1 : 0;
    case Opcode::kSelect: return Select(a != 0, b, c);
    case Opcode::kAbs: return Abs(a);
    case Opcode::kSqrt: return Sqrt(a);
    case Opcode::kExp: return Exp(a);
    case Opcode::kLog: return Log(a);
    case Opcode::kLog1p: return Log1p(a);
    case Opcode::kTanh: return Tanh(a);
    case Opcode::kSigmoid: return Sigmoid(a);
    case Opcode::kErf: return Erf(a);
    case Opcode::kSin: return std::sin(a);
    case Opcode::kCos: return std::cos(a);
    case Opcode::kAtan: return Atan(a);
    case Opcode::kRint: return Rint(a);
    case Opcode::kFloor: return std::floor(a);
    case Opcode::kCeil: return std::ceil(a);
    case Opcode::kRound: return std::round(a);
    default: return constant;
  }
  // clang-format on
}

}  // namespace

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
  LODFLOW_CHECK(index >= 0 && index < Expression::kMaxInputs, "a formula has no input {}", index);
  return Symbol(std::make_shared<Node>(Node{Opcode::kInput, {}, index, 0}));
}

Expression::Expression(const std::vector<Symbol>& results) {
  std::map<const Symbol::Node*, int> numbers;
  const auto number = [&](const auto& self, const Symbol::Node& node) -> int {
    if (const auto known = numbers.find(&node); known != numbers.end()) return known->second;
    Instruction instruction = {node.opcode, {node.input}, node.constant};
    for (size_t i = 0; i < node.operands.size(); ++i) {
      instruction.operands.at(i) = self(self, *node.operands[i].node_);
    }
    if (node.opcode == Opcode::kInput) inputs_.set(node.input);
    instructions_.push_back(instruction);
    return numbers[&node] = static_cast<int>(instructions_.size()) - 1;
  };
  for (const Symbol& result : results) results_.push_back(number(number, *result.node_));
  LODFLOW_CHECK(instructions_.size() <= kMaxInstructions,
                "a formula has {} steps, and the limit is {}", instructions_.size(),
                kMaxInstructions);
  AssignRegisters();
}

int Expression::Arity(Opcode opcode) {
  if (opcode <= Opcode::kConstant) return 0;
  if (opcode == Opcode::kSelect) return 3;
  return opcode < Opcode::kSelect ? 2 : 1;
}

void Expression::AssignRegisters() {
  const int count = static_cast<int>(instructions_.size());
  std::vector<int> last_use(count);
  for (int n = 0; n < count; ++n) {
    const auto& operands = instructions_[n].operands;
    for (int k = 0; k < Arity(instructions_[n].opcode); ++k) last_use[operands[k]] = n;
  }
  for (const int result : results_) last_use[result] = count;
  std::array<int, kMaxRegisters> busy_until;
  busy_until.fill(-1);
  for (int n = 0; n < count; ++n) {
    auto* free = std::ranges::find_if(busy_until, [&](int use) { return use < n; });
    LODFLOW_CHECK(free != busy_until.end(), "a formula keeps more than {} values at once",
                  kMaxRegisters);
    *free = last_use[n];
    instructions_[n].target = static_cast<int>(free - busy_until.begin());
    registers_ = std::max(registers_, instructions_[n].target + 1);
  }
}

void Expression::Evaluate(const double* const* inputs, double* const* outputs,
                          int64_t count) const {
  std::array<double, kMaxInstructions> values;
  values[0] = 0;  // Read in place of the operands that an instruction lacks.
  for (int64_t i = 0; i < count; ++i) {
    for (size_t n = 0; n < instructions_.size(); ++n) {
      const auto& [opcode, at, constant, target] = instructions_[n];
      if (opcode == Opcode::kInput) {
        values[n] = inputs[at[0]] != nullptr ? inputs[at[0]][i] : 0;
      } else {
        values[n] = Apply(opcode, values[at[0]], values[at[1]], values[at[2]], constant);
      }
    }
    for (size_t k = 0; k < results_.size(); ++k) {
      if (outputs[k] != nullptr) outputs[k][i] = values[results_[k]];
    }
  }
}

void Expression::Evaluate(const float* const* inputs, float* const* outputs, int64_t count) const {
  simd::Evaluate(*this, inputs, outputs, count);
}

}  // namespace lodflow
