// Runs a formula (platform/expression.h) over tensors. float32 on the CPU goes through the recorded
// Expression and SIMD tiles; the GPU and the other types compile the formula itself.
#pragma once

#include <array>
#include <span>
#include <type_traits>

#include "framework/operator.h"
#include "operators/math/broadcast.h"
#include "operators/math/formulas.h"
#include "platform/expression.h"
#include "platform/for_each.h"

/// Opens a member function of a formula, whose numbers are of type T.
#ifdef __CUDACC__
#define LODFLOW_FORMULA                               \
  _Pragma("nv_exec_check_disable") template <class T> \
  __host__ __device__ T
#else
#define LODFLOW_FORMULA \
  template <class T>    \
  T
#endif

namespace lodflow {

inline constexpr size_t kMaxOperands = 8;

/// Writes each result of the expression that has a place in `outputs`.
template <class T>
void MapTiles(DeviceContext& device, const Expression& expression,
              std::span<const Operand<T>> operands, std::span<T* const> outputs, int64_t count);

inline namespace LODFLOW_TARGET {

/// A formula takes its constants from the operator, if it has any.
template <class Formula>
Formula MakeFormula(Operator& op) {
  if constexpr (std::is_empty_v<Formula>) {
    return {};
  } else {
    return Formula(op);
  }
}

/// See Operator::KeepsZeroRows.
template <class Formula>
bool FormulaKeepsZeros(const Formula& formula) {
  if constexpr (requires { formula.KeepsZeros(); }) return formula.KeepsZeros();
  return false;
}

/// `Function` maps `const T* inputs`, of which there are kInputs, to one T.
template <class Function, size_t kInputs>
class Map {
  static_assert(kInputs <= kMaxOperands);

 public:
  explicit Map(Function function) : function_(function), expression_(Record(function)) {}

  const Function& function() const { return function_; }
  const Expression& expression() const { return expression_; }

  template <class T>
  void Run(DeviceContext& device, const std::array<Operand<T>, kInputs>& operands, T* out,
           int64_t count) const {
    if constexpr (!kOnGpu && std::is_same_v<T, float>) {
      MapTiles<T>(device, expression_, operands, {&out, 1}, count);
    } else {
      ForEach(device, count, Element<T>{function_, operands, out});
    }
  }

  template <class T>
  struct Element {
    Function function;
    std::array<Operand<T>, kInputs> operands;
    T* out;

    LODFLOW_DEVICE void operator()(int64_t i) const {
      T inputs[kInputs];
      for (size_t k = 0; k < kInputs; ++k) inputs[k] = operands[k][i];
      out[i] = function(inputs);
    }
  };

 private:
  static Expression Record(const Function& function) {
    std::vector<Symbol> inputs;
    inputs.reserve(kInputs);
    for (int k = 0; k < static_cast<int>(kInputs); ++k) inputs.push_back(Symbol::Input(k));
    return Expression(function(inputs.data()));
  }

  Function function_;
  Expression expression_;
};

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
