// A formula is written once, over a generic number type:
//
//   template <class T> T Swish(T x) { return x * Sigmoid(x); }
//
// With float it computes. With Symbol it records itself, and the record becomes an Expression that
// the CPU runs over tiles with SIMD instructions.
#pragma once

#include <array>
#include <bitset>
#include <cmath>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "platform/activation.h"
#include "platform/host_device.h"

namespace lodflow {

enum class Opcode : uint8_t {
  kInput,
  kConstant,
  kAdd,
  kSubtract,
  kMultiply,
  kMultiplyNoNan,
  kDivide,
  kMax,
  kMin,
  kPow,
  kLess,
  kSelect,
  kAbs,
  kSqrt,
  kExp,
  kLog,
  kLog1p,
  kTanh,
  kSigmoid,
  kErf,
  kSin,
  kCos,
  kAtan,
  kFloor,
  kCeil,
  kRint,
  kRound,
};

/// A number that is not known yet.
class Symbol {
 public:
  explicit Symbol(double constant);
  Symbol(Opcode opcode, std::vector<Symbol> operands);
  static Symbol Input(int index);

  // Out of line, or nvcc would compile them for the GPU along with the formulas.
  Symbol(const Symbol& other);
  Symbol& operator=(const Symbol& other);
  ~Symbol();

 private:
  friend class Expression;
  struct Node;
  explicit Symbol(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

  std::shared_ptr<const Node> node_;
};

/// Recorded formulas as a list of instructions, each of which names earlier ones as its operands.
class Expression {
 public:
  static constexpr int kMaxInputs = 256;
  static constexpr int kMaxInstructions = 1024;
  static constexpr int kMaxRegisters = 512;

  struct Instruction {
    Opcode opcode;
    std::array<int, 3> operands;  ///< For kInput, the first is the number of the input.
    double constant;
    int target;  ///< The register for its value, which later ones reuse.
  };

  explicit Expression(const Symbol& result) : Expression(std::vector{result}) {}
  explicit Expression(const std::vector<Symbol>& results);

  /// How many operands an instruction has.
  static int Arity(Opcode opcode);

  const std::vector<Instruction>& instructions() const { return instructions_; }
  /// The instruction that gives each result.
  const std::vector<int>& results() const { return results_; }
  int registers() const { return registers_; }
  bool Reads(int input) const { return inputs_[input]; }
  /// Whether the result is that input, unchanged.
  bool Is(int input) const { return instructions_.size() == 1 && Reads(input); }

  /// outputs[k][i] = result k of (inputs[0][i], inputs[1][i], ...), for i < count. A null input
  /// is zeros, and a null output is skipped. Outputs are written in order, and may be inputs too.
  void Evaluate(const double* const* inputs, double* const* outputs, int64_t count) const;
  /// The same, with SIMD instructions.
  void Evaluate(const float* const* inputs, float* const* outputs, int64_t count) const;

 private:
  void AssignRegisters();

  std::vector<Instruction> instructions_;
  std::vector<int> results_;
  std::bitset<kMaxInputs> inputs_;
  int registers_ = 0;
};

// What a formula may use, besides constants written as T(0.5).

inline Symbol operator+(const Symbol& a, const Symbol& b) { return {Opcode::kAdd, {a, b}}; }
inline Symbol operator-(const Symbol& a, const Symbol& b) { return {Opcode::kSubtract, {a, b}}; }
inline Symbol operator*(const Symbol& a, const Symbol& b) { return {Opcode::kMultiply, {a, b}}; }
inline Symbol operator/(const Symbol& a, const Symbol& b) { return {Opcode::kDivide, {a, b}}; }
inline Symbol operator-(const Symbol& a) { return a * Symbol(-1.0); }
inline Symbol operator<(const Symbol& a, const Symbol& b) { return {Opcode::kLess, {a, b}}; }
inline Symbol operator>(const Symbol& a, const Symbol& b) { return b < a; }

inline Symbol Select(const Symbol& condition, const Symbol& yes, const Symbol& no) {
  return {Opcode::kSelect, {condition, yes, no}};
}
template <class T>
LODFLOW_HOST_DEVICE T Select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

#define LODFLOW_UNARY_FUNCTION(Name, value)                              \
  inline Symbol Name(const Symbol& a) { return {Opcode::k##Name, {a}}; } \
  template <class T>                                                     \
  LODFLOW_HOST_DEVICE T Name(T a) {                                      \
    return value;                                                        \
  }
LODFLOW_UNARY_FUNCTION(Abs, std::abs(a))
LODFLOW_UNARY_FUNCTION(Sqrt, std::sqrt(a))
LODFLOW_UNARY_FUNCTION(Exp, std::exp(a))
LODFLOW_UNARY_FUNCTION(Log, std::log(a))
LODFLOW_UNARY_FUNCTION(Log1p, std::log1p(a))
LODFLOW_UNARY_FUNCTION(Tanh, std::tanh(a))
LODFLOW_UNARY_FUNCTION(Sigmoid, T(1) / (T(1) + std::exp(-a)))
LODFLOW_UNARY_FUNCTION(Erf, std::erf(a))
LODFLOW_UNARY_FUNCTION(Sin, std::sin(a))
LODFLOW_UNARY_FUNCTION(Cos, std::cos(a))
LODFLOW_UNARY_FUNCTION(Atan, std::atan(a))
LODFLOW_UNARY_FUNCTION(Floor, std::floor(a))
LODFLOW_UNARY_FUNCTION(Ceil, std::ceil(a))
LODFLOW_UNARY_FUNCTION(Rint, std::rint(a))
LODFLOW_UNARY_FUNCTION(Round, std::round(a))
#undef LODFLOW_UNARY_FUNCTION

/// a × b, but 0 if a is 0, even if b is NaN or infinite. A gradient is multiplied by a slope in
/// this way, so that a value which was masked has no effect.
inline Symbol MultiplyNoNan(const Symbol& a, const Symbol& b) {
  return {Opcode::kMultiplyNoNan, {a, b}};
}
template <class T>
LODFLOW_HOST_DEVICE T MultiplyNoNan(T a, T b) {
  return a * (a == 0 ? T(0) : b);
}

/// Max and Min give NaN if either is NaN.
inline Symbol Max(const Symbol& a, const Symbol& b) { return {Opcode::kMax, {a, b}}; }
inline Symbol Min(const Symbol& a, const Symbol& b) { return {Opcode::kMin, {a, b}}; }
template <class T>
LODFLOW_HOST_DEVICE T Max(T a, T b) {
  return a < b || b != b ? b : a;
}
template <class T>
LODFLOW_HOST_DEVICE T Min(T a, T b) {
  return b < a || b != b ? b : a;
}

/// Integers are exact, and a negative power of one rounds towards zero.
inline Symbol Pow(const Symbol& a, const Symbol& b) { return {Opcode::kPow, {a, b}}; }
template <class T>
LODFLOW_HOST_DEVICE T Pow(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    if (b < 0 && a != 1 && a != -1) return 0;
    T power = 1;
    for (; b != 0; b /= 2, a *= a) power *= b % 2 != 0 ? a : 1;
    return power;
  } else {
    return std::pow(a, b);
  }
}

template <class T>
LODFLOW_HOST_DEVICE T Activate(Activation activation, T x) {
  if (activation == Activation::kSigmoid) return Sigmoid(x);
  if (activation == Activation::kTanh) return Tanh(x);
  return activation == Activation::kRelu ? Max(x, T(0)) : x;
}

/// The derivative of an activation, where its result is `y`.
template <class T>
LODFLOW_HOST_DEVICE T Slope(Activation activation, T y) {
  if (activation == Activation::kSigmoid) return y * (T(1) - y);
  if (activation == Activation::kTanh) return T(1) - y * y;
  return activation == Activation::kRelu ? Select(y > T(0), T(1), T(0)) : T(1);
}

}  // namespace lodflow
