// An operator of one input, from its formula and derivative alone:
//
//   struct Square {
//     LODFLOW_FORMULA Y(T x) const { return x * x; }
//     LODFLOW_FORMULA Dx(T x, T /*y*/, T dy) const { return MultiplyNoNan(dy, T(2) * x); }
//   };
//   LODFLOW_ACTIVATION(square, Square, "x².");
//
// The gradient operator asks only for those of X and Out that Dx uses. A formula with Overridable
// constants (operators/common/overrides.h) resolves them in a member `bool Resolve(Context&)`.
// One with a float32 kernel of its own for the CPU offers it in a member `TrySimd`, as Gelu does.
#pragma once

#include "framework/registry.h"
#include "operators/common/simd_kernel.h"
#include "operators/math/branchless.h"
#include "operators/math/formula.h"
#include "platform/for_each_wide.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// The base of a formula that needs only what Branchless has. On the CPU, it is then compiled as
/// one loop.
struct Arithmetic {};

template <class Function, size_t kInputs>
struct ArithmeticElement {
  Function function;
  std::array<const float*, kInputs> operands;
  float* out;

  void operator()(int64_t i) const {
    const Branchless inputs[] = {Branchless(operands[0][i]), Branchless(operands[1 % kInputs][i]),
                                 Branchless(operands[2 % kInputs][i])};
    out[i] = function(inputs).value;
  }
};

/// The recorded Expression has the attributes built in, and so cannot run if an input overrides
/// one.
template <class T, class Function, size_t kInputs>
void RunResolved(Context& ctx, const Map<Function, kInputs>& map,
                 const std::array<Operand<T>, kInputs>& operands, T* out, int64_t count) {
  using Element = typename Map<Function, kInputs>::template Element<T>;
  [[maybe_unused]] Element each = {map.function(), operands, out};
  [[maybe_unused]] bool overridden = false;
  constexpr bool kOverridable = requires(Function function) { function.formula.Resolve(ctx); };
  if constexpr (kOverridable) overridden = each.function.formula.Resolve(ctx);
  if constexpr (kHasSimd<T> && std::is_base_of_v<Arithmetic, decltype(Function::formula)>) {
    ArithmeticElement<Function, kInputs> element = {each.function, {}, out};
    // The last operand is always there, and stands in for those that the formula does not read.
    for (size_t k = 0; k < kInputs; ++k) {
      element.operands[k] = (operands[k].data != nullptr ? operands[k] : operands.back()).data;
    }
    if (TryForEachWide(ctx.device(), count, element)) return;
  }
  if constexpr (kHasSimd<T> && requires { &decltype(Function::formula)::TrySimd; }) {
    const T* dy = kInputs > 1 ? operands.back().data : nullptr;
    if (each.function.formula.TrySimd(ctx.device().threads, operands[0].data, dy, out, count))
      return;
  }
  if constexpr (kOverridable) {
    if (overridden) return ForEach(ctx.device(), count, each);
  }
  map.Run(ctx.device(), operands, out, count);
}

template <class Formula>
struct Unary : Operator, HasFormulas {
  struct Function {
    Formula formula;
    LODFLOW_FORMULA operator()(const T* in) const { return formula.Y(in[0]); }
  };

  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The result, with X's shape and LoD.");
  Map<Function, 1> map{{MakeFormula<Formula>(*this)}};

  bool KeepsZeroRows() const override { return FormulaKeepsZeros(map.function().formula); }
  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}); }
  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out); }

  std::optional<Formulas> formulas() const override {
    const Formula& formula = map.function().formula;
    if constexpr (requires { formula.Valid(); }) {
      if (!formula.Valid()) return std::nullopt;
    }
    Formulas all = {map.expression(), {}, &typeid(Unary)};
    const Symbol in = Symbol::Input(0);
    if constexpr (requires { formula.Dx(in, in, in); }) {
      all.derivatives.emplace_back(formula.Dx(in, Symbol::Input(1), Symbol::Input(2)));
    }
    return all;
  }

  template <class T>
  void Compute(Context& ctx) const {
    RunResolved<T>(ctx, map, {{{ctx.Read<T>(x)}}}, ctx.Write<T>(out), ctx.Input<Tensor>(x).numel());
  }
};

template <class Formula>
struct UnaryGrad : Operator {
  struct Function {
    Formula formula;
    LODFLOW_FORMULA operator()(const T* in) const { return formula.Dx(in[0], in[1], in[2]); }
  };

  using Operator::Operator;
  Map<Function, 3> map{{MakeFormula<Formula>(*this)}};
  InputSlot x = map.expression().Reads(0) ? Input("X", "The forward input.") : InputSlot();
  InputSlot y = map.expression().Reads(1) ? Input("Out", "The forward result.") : InputSlot();
  InputSlot dy = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    if (ctx.Has(x)) ctx.ExpectSameShape(dy, x);
    if (ctx.Has(y)) ctx.ExpectSameShape(dy, y);
    ctx.ShareShape(ctx.Has(x) ? x : (ctx.Has(y) ? y : dy), dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const auto operand = [&](InputSlot slot) {
      return Operand<T>{ctx.Has(slot) ? ctx.Read<T>(slot) : nullptr};
    };
    RunResolved<T>(ctx, map, {operand(x), operand(y), operand(dy)}, ctx.Write<T>(dx),
                   ctx.Input<Tensor>(dy).numel());
  }
};

}  // namespace LODFLOW_TARGET
}  // namespace lodflow

#define LODFLOW_ACTIVATION(type, Formula, doc) \
  LODFLOW_DIFFERENTIABLE(type, ::lodflow::Unary<Formula>, ::lodflow::UnaryGrad<Formula>, doc)
