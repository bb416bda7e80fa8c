// An Expression as threaded code for an accumulator machine. The accumulator is a *strip* of eight
// vectors, which stay in registers from one instruction to the next:
//
//   exp(x * w) * h + b        load x, multiply by w, exp;  multiply by h, add b, store
//
// Expression::Evaluate would store each of those values, and load it again. This takes longer to
// prepare, and so is for a formula that runs on many rows.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "platform/expression.h"
#include "platform/memory/pooled.h"

namespace lodflow::simd {

/// The elements of a strip.
int StripWidth();

class ThreadedCode {
 public:
  enum class Shape : uint8_t {
    kNone,  ///< An input is zeros, and an output is skipped.
    kRow,
    kScalar,  ///< An input is broadcast, and a strip's sum is added to an output.
  };
  struct Output {
    Shape shape = Shape::kNone;
    bool adds = false;  ///< To what is there.
    int replaces = -1;  ///< The input whose memory it has, if any.
  };
  /// Where an input or an output is. A tensor may be broadcast or summed by a distance of 0.
  struct Place {
    float* data;
    int64_t stride;  ///< From one step to the next.
    int64_t pitch;   ///< From one strip to the next.
    bool cold;       ///< If it is not in a cache yet, each step prefetches for a later one.
  };

  /// Whether the machine has its operations, and room for its values.
  static bool Takes(const Expression& expression);
  /// Code that `speculates` takes MultiplyNoNan for a plain product, which is much faster. Its
  /// outputs are right unless one of them is NaN.
  ThreadedCode(const Expression& expression, std::span<const Shape> inputs,
               std::span<const Output> outputs, bool speculates = false);

  static constexpr int kMaxStrips = 16;
  /// Runs the steps in order, each on all strips.
  void Run(const Place* inputs, const Place* outputs, int steps, int strips) const;

  // The rest is for the machine.

  enum class Operation : uint8_t {
    kCopy,
    kSum,  ///< Stores the sum of the vectors of the strip at its operand.
    kAdd,
    kMultiply,
    // Each of these is followed by its form with the operands swapped.
    kSubtract,
    kSubtractFrom,
    kMultiplyNoNan,
    kMultiplyNoNanSwapped,
    kDivide,
    kDivideInto,
    kLess,
    kGreater,
    // A multiplication, and then another operation, which may take a second operand.
    kMultiplyAdd,
    kMultiplyNoNanAdd,
    kMultiplyNoNanSwappedAdd,
    kMultiplySum,
    kMultiplyExp,
    kMultiplyTwice,
    kAddProducts,  ///< Accumulator × first operand + what it loads × second operand.
    // These keep the accumulator, and give its product with what they load to their operand.
    kStoreProduct,
    kAccumulateProduct,
    kSumProduct,
    kSelect,
    kSqrt,
    kExp,
    kSigmoid,
    kTanh,
    kReturn,
  };
  static constexpr int kMaxSlots = 96;
  static constexpr int kMaxInstructions = 512;
  static constexpr int kNoSlot = -1;

  /// A *slot* holds the address of a strip, which is part of a row or a temporary.
  struct Instruction {
    Operation operation;
    int load = kNoSlot;  ///< Into the accumulator, before the operation.
    std::array<int, 2> operands = {kNoSlot, kNoSlot};
    int store = kNoSlot;
    bool broadcasts = false;  ///< What it loads is one number.
    void (*handler)() = nullptr;
  };
  struct Port {
    int slot;
    int number;  ///< Among the inputs, or the outputs.
    bool is_output;
  };
  struct Constant {
    int slot;
    float value;
  };
  struct Program {
    PooledVector<Instruction> instructions;
    PooledVector<Port> ports;
    PooledVector<Port> sums;  ///< Their slots get a vector for each strip.
    PooledVector<Constant> constants;
    int slots = 0;
  };

 private:
  Program program_;
};

/// Chooses instructions and slots, and leaves the handlers null.
ThreadedCode::Program SelectInstructions(const Expression& expression,
                                         std::span<const ThreadedCode::Shape> inputs,
                                         std::span<const ThreadedCode::Output> outputs,
                                         bool speculates);

}  // namespace lodflow::simd
