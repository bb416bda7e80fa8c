#include "platform/codegen/expression_code.h"

#include <bit>

#include "platform/error.h"

namespace lodflow {
namespace {

// Hexadecimal is exact, and keeps the sign of a zero.
std::string Literal(double value) {
  if (std::isfinite(value)) return Format("T({:a})", value);
  return Format("T(__longlong_as_double({}LL))", std::bit_cast<int64_t>(value));
}

// In terms of the numbers of the operands.
std::string_view PatternOf(Opcode opcode) {
  // clang-format off
  switch (opcode) {
    case Opcode::kAdd: return "v{} + v{}";
    case Opcode::kSubtract: return "v{} - v{}";
    case Opcode::kMultiply: return "v{} * v{}";
    case Opcode::kMultiplyNoNan: return "MultiplyNoNan(v{}, v{})";
    case Opcode::kDivide: return "v{} / v{}";
    case Opcode::kMax: return "Max(v{}, v{})";
    case Opcode::kMin: return "Min(v{}, v{})";
    case Opcode::kPow: return "Pow(v{}, v{})";
    case Opcode::kLess: return "v{} < v{} ? T(1) : T(0)";
    case Opcode::kSelect: return "v{} != T(0) ? v{} : v{}";
    case Opcode::kAbs: return "Abs(v{})";
    case Opcode::kSqrt: return "Sqrt(v{})";
    case Opcode::kExp: return "Exp(v{})";
    case Opcode::kLog: return "Log(v{})";
    case Opcode::kLog1p: return "Log1p(v{})";
    case Opcode::kTanh: return "Tanh(v{})";
    case Opcode::kSigmoid: return "Sigmoid(v{})";
    case Opcode::kErf: return "Erf(v{})";
    case Opcode::kSin: return "Sin(v{})";
    case Opcode::kCos: return "Cos(v{})";
    case Opcode::kAtan: return "Atan(v{})";
    case Opcode::kRint: return "Rint(v{})";
    case Opcode::kFloor: return "Floor(v{})";
    case Opcode::kCeil: return "Ceil(v{})";
    case Opcode::kRound: return "Round(v{})";
    case Opcode::kInput:
    case Opcode::kConstant: break;
  }
  // clang-format on
  Fail("opcode {} is not a function", static_cast<int>(opcode));
}

std::string Print(const Expression::Instruction& instruction, std::span<const std::string> inputs) {
  const auto [a, b, c] = instruction.operands;
  if (instruction.opcode == Opcode::kConstant) return Literal(instruction.constant);
  if (instruction.opcode != Opcode::kInput) return Format(PatternOf(instruction.opcode), a, b, c);
  LODFLOW_CHECK(a < std::ssize(inputs), "a formula reads input {} of {}", a, inputs.size());
  return inputs[a];
}

}  // namespace

void Encode(const Expression& expression, std::vector<int64_t>& words) {
  words.push_back(std::ssize(expression.instructions()));
  for (const auto& [opcode, operands, constant, target] : expression.instructions()) {
    words.push_back(static_cast<int64_t>(opcode));
    if (opcode == Opcode::kInput) words.push_back(operands[0]);
    if (opcode == Opcode::kConstant) words.push_back(std::bit_cast<int64_t>(constant));
    words.insert(words.end(), operands.begin(), operands.begin() + Expression::Arity(opcode));
  }
  words.push_back(std::ssize(expression.results()));
  words.insert(words.end(), expression.results().begin(), expression.results().end());
}

Expression DecodeExpression(std::span<const int64_t>& words) {
  const auto next = [&] {
    LODFLOW_CHECK(!words.empty(), "an encoded formula ends early");
    const int64_t word = words.front();
    words = words.subspan(1);
    return word;
  };
  const auto next_below = [&](int64_t limit) {
    const int64_t word = next();
    LODFLOW_CHECK(word >= 0 && word < limit, "an encoded formula has {} where 0 to {} belongs",
                  word, limit - 1);
    return static_cast<int>(word);
  };
  std::vector<Symbol> values;
  const auto next_values = [&](int count) {
    std::vector<Symbol> named;
    while (std::ssize(named) < count) named.push_back(values[next_below(std::ssize(values))]);
    return named;
  };
  for (int left = next_below(Expression::kMaxInstructions + 1); left > 0; --left) {
    const auto opcode = static_cast<Opcode>(next_below(static_cast<int>(Opcode::kRound) + 1));
    if (opcode == Opcode::kInput) {
      values.push_back(Symbol::Input(next_below(Expression::kMaxInputs)));
    } else if (opcode == Opcode::kConstant) {
      values.emplace_back(std::bit_cast<double>(next()));
    } else {
      values.emplace_back(opcode, next_values(Expression::Arity(opcode)));
    }
  }
  return Expression(next_values(next_below(Expression::kMaxInstructions + 1)));
}

std::string PrintStatements(const Expression& expression, std::span<const std::string> inputs,
                            std::span<const std::string> outputs) {
  const std::vector<int>& results = expression.results();
  LODFLOW_CHECK(outputs.size() == results.size(), "a formula has {} results, not {}",
                results.size(), outputs.size());
  std::string text;
  for (size_t n = 0; n < expression.instructions().size(); ++n) {
    text += Format("const T v{} = {};\n", n, Print(expression.instructions()[n], inputs));
  }
  for (size_t k = 0; k < results.size(); ++k) {
    if (!outputs[k].empty()) text += Format("{} = v{};\n", outputs[k], results[k]);
  }
  return text;
}

}  // namespace lodflow
