// From an Expression to the instructions of ThreadedCode. They keep the expression's order, which
// is depth first, so that most find an operand in the accumulator.
#include <algorithm>
#include <optional>

#include "platform/cpu/threaded_code.h"

namespace lodflow::simd {
namespace {

using Operation = ThreadedCode::Operation;
using Output = ThreadedCode::Output;
using Shape = ThreadedCode::Shape;
constexpr int kNoSlot = ThreadedCode::kNoSlot;
// For the operands of one instruction that are scalars, and so must first be broadcast.
constexpr int kSpareSlots = 2;

// The operations for an accumulator that holds the first operand, and the second.
struct Forms {
  Operation first;
  std::optional<Operation> second;
};

std::optional<Forms> FormsOf(Opcode opcode) {
  using enum ThreadedCode::Operation;
  // clang-format off
  switch (opcode) {
    case Opcode::kAdd: return Forms{kAdd, kAdd};
    case Opcode::kSubtract: return Forms{kSubtract, kSubtractFrom};
    case Opcode::kMultiply: return Forms{kMultiply, kMultiply};
    case Opcode::kMultiplyNoNan: return Forms{kMultiplyNoNan, kMultiplyNoNanSwapped};
    case Opcode::kDivide: return Forms{kDivide, kDivideInto};
    case Opcode::kLess: return Forms{kLess, kGreater};
    case Opcode::kSelect: return Forms{kSelect};
    case Opcode::kSqrt: return Forms{kSqrt};
    case Opcode::kExp: return Forms{kExp};
    case Opcode::kSigmoid: return Forms{kSigmoid};
    case Opcode::kTanh: return Forms{kTanh};
    default: return std::nullopt;
  }
  // clang-format on
}

std::optional<Operation> SuperinstructionOf(Operation first, Operation second) {
  using enum ThreadedCode::Operation;
  constexpr std::array<Operation, 3> kPairs[] = {
      {kMultiply, kAdd, kMultiplyAdd},
      {kMultiply, kSum, kMultiplySum},
      {kMultiply, kExp, kMultiplyExp},
      {kMultiply, kMultiply, kMultiplyTwice},
      {kMultiplyNoNan, kAdd, kMultiplyNoNanAdd},
      {kMultiplyNoNanSwapped, kAdd, kMultiplyNoNanSwappedAdd}};
  for (const auto& [a, b, both] : kPairs) {
    if (a == first && b == second) return both;
  }
  return std::nullopt;
}

// A peephole pass, which makes one instruction of a multiplication and the one after it.
void Contract(PooledVector<ThreadedCode::Instruction>& code) {
  for (size_t i = 0; i + 1 < code.size(); ++i) {
    const ThreadedCode::Instruction first = code[i], second = code[i + 1];
    const std::optional<Operation> both = SuperinstructionOf(first.operation, second.operation);
    if (!both || first.store != kNoSlot || second.load != kNoSlot) continue;
    code[i] = {
        *both, first.load, {first.operands[0], second.operands[0]}, second.store, first.broadcasts};
    code.erase(code.begin() + i + 1);
  }
}

// Whether the instructions overwrite a temporary, or end, before they read it.
bool IsDead(int slot, std::span<const ThreadedCode::Instruction> code) {
  for (const ThreadedCode::Instruction& later : code) {
    if (later.load == slot || std::ranges::count(later.operands, slot) > 0) return false;
    if (later.store == slot) break;
  }
  return true;
}

// Another, which keeps the first product of a × b + c × d out of its temporary.
void AddProducts(PooledVector<ThreadedCode::Instruction>& code, int temporaries) {
  for (size_t i = 0; i + 1 < code.size(); ++i) {
    const ThreadedCode::Instruction first = code[i], second = code[i + 1];
    const int product = first.store;
    if (first.operation != Operation::kMultiply || second.operation != Operation::kMultiplyAdd ||
        first.load != kNoSlot || second.load == kNoSlot || product >= temporaries ||
        second.operands[1] != product || second.operands[0] == product || second.load == product ||
        !IsDead(product, std::span(code).subspan(i + 2)))
      continue;
    code[i] = {Operation::kAddProducts,
               second.load,
               {first.operands[0], second.operands[0]},
               second.store,
               second.broadcasts};
    code.erase(code.begin() + i + 1);
  }
}

std::span<const int> OperandsOf(const Expression::Instruction& instruction) {
  return std::span(instruction.operands).first(Expression::Arity(instruction.opcode));
}

class Selector {
 public:
  Selector(const Expression& expression, std::span<const Shape> inputs,
           std::span<const Output> outputs, bool speculates)
      : source_(expression.instructions()),
        results_(expression.results()),
        inputs_(inputs),
        outputs_(outputs),
        values_(source_.size(), {.is_guarded = !speculates}) {
    // The first slots are the expression's registers, and then the spare ones.
    registers_ = expression.registers();
    program_.slots = registers_ + kSpareSlots;
    for (size_t k = 0; k < results_.size(); ++k)
      values_[results_[k]].uses += outputs[k].shape != Shape::kNone;
    for (int n = static_cast<int>(source_.size()); n-- > 0;) {
      if (values_[n].uses == 0) continue;
      values_[n].last_use = std::max(values_[n].last_use, n);
      const Opcode opcode = source_[n].opcode;
      if (opcode == Opcode::kSelect) values_[source_[n].operands[0]].is_guarded = true;
      for (const int operand : OperandsOf(source_[n])) {
        ++values_[operand].uses;
        values_[operand].is_guarded |= values_[n].is_guarded || opcode == Opcode::kLess;
        values_[operand].last_use = std::max(values_[operand].last_use, n);
      }
    }
  }

  ThreadedCode::Program Select() {
    for (int n = 0; n < std::ssize(source_); ++n) {
      if (values_[n].uses > 0 && IsLeaf(n)) AddLeaf(n);
    }
    PooledVector<int> late;
    for (int n = 0; n < std::ssize(source_); ++n) {
      if (values_[n].uses == 0) continue;
      if (!IsLeaf(n)) AddOperation(n);
      for (int k = 0; k < std::ssize(results_); ++k) {
        if (results_[k] != n || outputs_[k].shape == Shape::kNone) continue;
        IsReadAfter(outputs_[k].replaces, n) ? late.push_back(k) : AddOutput(k);
      }
      for (int k = 0; n == held_ && k < std::ssize(results_); ++k) TryToAddProduct(k);
    }
    for (const int k : late) AddOutput(k);
    Contract(program_.instructions);
    AddProducts(program_.instructions, registers_);
    program_.instructions.push_back({Operation::kReturn});
    return std::move(program_);
  }

 private:
  struct Value {
    int uses = 0;
    int last_use = 0;
    int slot = kNoSlot;
    bool is_scalar = false;
    bool is_guarded = false;  // It keeps its MultiplyNoNan, as where a test could hide a NaN.
  };

  bool IsLeaf(int n) const { return source_[n].opcode <= Opcode::kConstant; }
  Opcode OpcodeOf(int n) const {
    const bool is_plain = source_[n].opcode == Opcode::kMultiplyNoNan && !values_[n].is_guarded;
    return is_plain ? Opcode::kMultiply : source_[n].opcode;
  }

  bool IsReadAfter(int input, int position) const {
    for (size_t n = 0; n < source_.size(); ++n) {
      if (source_[n].opcode == Opcode::kInput && source_[n].operands[0] == input &&
          values_[n].last_use > position)
        return true;
    }
    return false;
  }

  void AddLeaf(int n) {
    const int slot = values_[n].slot = program_.slots++, input = source_[n].operands[0];
    if (source_[n].opcode == Opcode::kConstant || inputs_[input] == Shape::kNone) {
      program_.constants.push_back({slot, static_cast<float>(source_[n].constant)});
    } else {
      program_.ports.push_back({slot, input, false});
      values_[n].is_scalar = inputs_[input] == Shape::kScalar;
    }
  }

  void DropStore() {
    int& store = program_.instructions[holder_].store;
    if (store < registers_) store = kNoSlot;
  }

  // Adds an instruction on value n. If nothing else needs that value, it is never stored.
  ThreadedCode::Instruction& Emit(Operation operation, int n) {
    if (n == held_ && values_[n].uses == 1) DropStore();
    const int load = std::exchange(held_, -1) == n ? kNoSlot : values_[n].slot;
    return program_.instructions.emplace_back(ThreadedCode::Instruction{
        .operation = operation, .load = load, .broadcasts = values_[n].is_scalar});
  }

  void AddOperation(int n) {
    const Forms forms = FormsOf(OpcodeOf(n)).value();
    std::array<int, 3> operands = source_[n].operands;
    // Only the accumulator can broadcast.
    const bool swaps = forms.second && !values_[operands[0]].is_scalar &&
                       (operands[1] == held_ || values_[operands[1]].is_scalar);
    if (swaps) std::swap(operands[0], operands[1]);
    std::array<int, 2> slots = {kNoSlot, kNoSlot};
    for (int k = 0; k + 1 < Expression::Arity(source_[n].opcode); ++k) {
      const int operand = operands.at(k + 1);
      slots.at(k) = values_[operand].is_scalar ? registers_ + k : values_[operand].slot;
      if (values_[operand].is_scalar) Emit(Operation::kCopy, operand).store = slots.at(k);
    }
    ThreadedCode::Instruction& instruction = Emit(swaps ? *forms.second : forms.first, operands[0]);
    instruction.operands = slots;
    instruction.store = values_[n].slot = source_[n].target;
    held_ = n;
    holder_ = program_.instructions.size() - 1;
  }

  int AddOutputPort(int k) {
    (outputs_[k].shape == Shape::kRow ? program_.ports : program_.sums)
        .push_back({program_.slots, k, true});
    return program_.slots++;
  }

  // Writes an output ahead of its turn, if it is the accumulator times a leaf. A gradient has many.
  void TryToAddProduct(int k) {
    const int n = results_[k];
    const auto [shape, adds, replaces] = outputs_[k];
    if (shape == Shape::kNone || values_[n].uses != 1 || OpcodeOf(n) != Opcode::kMultiply) return;
    int own = source_[n].operands[0], factor = source_[n].operands[1];
    if (factor == held_) std::swap(own, factor);
    if (own != held_ || !IsLeaf(factor) || IsReadAfter(replaces, held_)) return;
    using enum ThreadedCode::Operation;
    const Operation of_row = adds ? kAccumulateProduct : kStoreProduct;
    program_.instructions.push_back({.operation = shape == Shape::kRow ? of_row : kSumProduct,
                                     .load = values_[factor].slot,
                                     .operands = {AddOutputPort(k), kNoSlot},
                                     .broadcasts = values_[factor].is_scalar});
    values_[n].uses = 0;
    if (--values_[held_].uses == 0) DropStore();
  }

  void AddOutput(int k) {
    const int n = results_[k], slot = AddOutputPort(k);
    const auto [shape, adds, replaces] = outputs_[k];
    if (shape == Shape::kScalar) {
      Emit(Operation::kSum, n).operands[0] = slot;
    } else if (adds) {
      ThreadedCode::Instruction& instruction = Emit(Operation::kAdd, n);
      instruction.operands[0] = instruction.store = slot;
    } else if (n == held_ && values_[n].slot < registers_) {
      program_.instructions[holder_].store = values_[n].slot = slot;
    } else {
      Emit(Operation::kCopy, n).store = slot;
    }
  }

  const std::vector<Expression::Instruction>& source_;
  const std::vector<int>& results_;
  const std::span<const Shape> inputs_;
  const std::span<const Output> outputs_;
  PooledVector<Value> values_;
  ThreadedCode::Program program_;
  int registers_ = 0;
  int held_ = -1;      // The value in the accumulator.
  size_t holder_ = 0;  // The instruction that has computed it.
};

}  // namespace

bool ThreadedCode::Takes(const Expression& expression) {
  int64_t slots = expression.registers() + kSpareSlots + std::ssize(expression.results());
  int64_t length = std::ssize(expression.results()) + 1;
  for (const Expression::Instruction& instruction : expression.instructions()) {
    length += Expression::Arity(instruction.opcode);
    if (instruction.opcode > Opcode::kConstant && !FormsOf(instruction.opcode)) return false;
    slots += instruction.opcode <= Opcode::kConstant;
  }
  return slots <= kMaxSlots && length <= kMaxInstructions;
}

ThreadedCode::Program SelectInstructions(const Expression& expression,
                                         std::span<const Shape> inputs,
                                         std::span<const Output> outputs, bool speculates) {
  return Selector(expression, inputs, outputs, speculates).Select();
}

}  // namespace lodflow::simd
