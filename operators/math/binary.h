// An operator of two broadcast inputs, from its formula and derivatives alone:
//
//   struct Multiply {
//     LODFLOW_FORMULA Z(T x, T y) const { return x * y; }
//     LODFLOW_FORMULA Dx(T /*x*/, T y, T /*z*/, T dz) const { return MultiplyNoNan(dz, y); }
//     LODFLOW_FORMULA Dy(T x, T /*y*/, T /*z*/, T dz) const { return MultiplyNoNan(dz, x); }
//   };
//   LODFLOW_ELEMENTWISE(elementwise_mul, Multiply, "x × y.");
#pragma once

#include "framework/registry.h"
#include "operators/math/formula.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// The slots and shapes that arithmetic, comparisons and logic share.
struct Broadcasting : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The first operand.");
  InputSlot y = Input("Y", "The second, of the same type. Axes of size 1 stretch, in either.");
  OutputSlot out = Output("Out", "The result, with X's LoD.");
  int axis =
      Attr("axis", -1, "Where the shorter shape starts in the longer; -1 aligns their ends.");

  // An operand that is stretched along the first axis of the result is a weight.
  Independence Independent(Context& ctx) const override {
    const Alignment dims = Align(ctx.DimsOf(x), ctx.DimsOf(y), axis);
    return RowWise({dims.x[0] == 1 ? InputSlot() : x, dims.y[0] == 1 ? InputSlot() : y});
  }

  void InferShapeAs(DataType dtype, Context& ctx) const {
    const auto& a = ctx.Input<LoDTensor>(x);
    const auto& b = ctx.Input<LoDTensor>(y);
    ctx.ExpectType(y, a.dtype());
    if (RowsMeet(a.dims(), b.dims(), axis)) ctx.ExpectAligned(y, x);
    ctx.SetShape(out, dtype, a.dims() == b.dims() ? a.dims() : Align(a.dims(), b.dims(), axis).out);
    ctx.SetLoD(out, a.lod());
  }

  template <class T>
  std::array<Operand<T>, 2> Operands(Context& ctx) const {
    std::array<Operand<T>, 2> operands;
    operands[0].data = ctx.Read<T>(x);
    operands[1].data = ctx.Read<T>(y);
    if (ctx.DimsOf(x) == ctx.DimsOf(y)) return operands;
    const Alignment dims = Align(ctx.DimsOf(x), ctx.DimsOf(y), axis);
    operands[0].broadcast = {dims.x, dims.out};
    operands[1].broadcast = {dims.y, dims.out};
    return operands;
  }
};

template <class Formula>
struct Binary : Broadcasting, HasFormulas {
  struct Function {
    Formula formula;
    LODFLOW_FORMULA operator()(const T* in) const { return formula.Z(in[0], in[1]); }
  };

  using Broadcasting::Broadcasting;
  Map<Function, 2> map{{MakeFormula<Formula>(*this)}};

  bool KeepsZeroRows() const override { return FormulaKeepsZeros(map.function().formula); }
  void InferShape(Context& ctx) const override { InferShapeAs(ctx.TypeOf(x), ctx); }

  std::optional<Formulas> formulas() const override {
    const Formula& formula = map.function().formula;
    Formulas all = {map.expression(), {}, &typeid(Binary)};
    const Symbol a = Symbol::Input(0), b = Symbol::Input(1);
    const Symbol z = Symbol::Input(2), dz = Symbol::Input(3);
    if constexpr (requires { formula.Dx(a, b, z, dz) + formula.Dy(a, b, z, dz); }) {
      all.derivatives = {Expression(formula.Dx(a, b, z, dz)), Expression(formula.Dy(a, b, z, dz))};
    }
    return all;
  }

  template <class T>
  void Compute(Context& ctx) const {
    map.Run(ctx.device(), Operands<T>(ctx), ctx.Write<T>(out), ctx.Output<Tensor>(out)->numel());
  }
};

template <class Formula>
struct BinaryGrad : Operator {
  template <bool kOfX>
  struct Function {
    Formula formula;
    LODFLOW_FORMULA operator()(const T* in) const {
      return kOfX ? formula.Dx(in[0], in[1], in[2], in[3]) : formula.Dy(in[0], in[1], in[2], in[3]);
    }
  };

  using Operator::Operator;
  Formula formula = MakeFormula<Formula>(*this);
  Map<Function<true>, 4> of_x{{formula}};
  Map<Function<false>, 4> of_y{{formula}};
  InputSlot dz = Input("Out@GRAD", "The gradient of Out.");
  InputSlot x = Input("X", "The first operand.", Reads(0) ? 0 : kShapeOnly | kOptional);
  InputSlot y = Input("Y", "The second operand.", Reads(1) ? 0U : kShapeOnly);
  InputSlot z = Reads(2) ? Input("Out", "The forward result.") : InputSlot();
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dy = Output("Y@GRAD", "The gradient of Y.", kOptional);
  int axis = Attr("axis", -1, "As in the forward operator.");

  bool Reads(int input) const {
    return of_x.expression().Reads(input) || of_y.expression().Reads(input);
  }
  InputSlot LikeX(Context& ctx) const { return ctx.Has(x) ? x : dz; }
  Alignment Shapes(Context& ctx) const {
    return Align(ctx.DimsOf(LikeX(ctx)), ctx.DimsOf(y), axis);
  }

  void InferShape(Context& ctx) const override {
    ctx.ExpectType(LikeX(ctx), ctx.TypeOf(y));
    ctx.ExpectShape(dz, ctx.TypeOf(y), Shapes(ctx).out);
    if (ctx.Has(z)) ctx.ExpectSameShape(z, dz);
    ctx.ShareShape(LikeX(ctx), dx);
    ctx.ShareShape(y, dy);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Alignment dims = Shapes(ctx);
    const std::array<Operand<T>, 4> operands = {{
        {Reads(0) ? ctx.Read<T>(x) : nullptr, {dims.x, dims.out}},
        {Reads(1) ? ctx.Read<T>(y) : nullptr, {dims.y, dims.out}},
        {Reads(2) ? ctx.Read<T>(z) : nullptr, {}},
        {ctx.Read<T>(dz), {}},
    }};
    if (ctx.Wants(dx)) Differentiate(ctx, of_x, operands, operands[0].broadcast, dx);
    if (ctx.Wants(dy)) Differentiate(ctx, of_y, operands, operands[1].broadcast, dy);
  }

  template <class Derivative, class T>
  void Differentiate(Context& ctx, const Derivative& derivative,
                     const std::array<Operand<T>, 4>& operands, const Broadcast& broadcast,
                     OutputSlot result) const {
    Tensor full = ctx.Input<Tensor>(dz);
    if (!derivative.expression().Is(3)) {
      full.DropMemory();
      T* values = reinterpret_cast<T*>(full.Allocate(ctx.device().allocator()));
      derivative.Run(ctx.device(), operands, values, full.numel());
    }
    if (broadcast.rank == 0) return ctx.Share(full, result);
    broadcast.SumBack(ctx.device(), full, ctx.WriteBytes(result));
  }
};

}  // namespace LODFLOW_TARGET
}  // namespace lodflow

#define LODFLOW_ELEMENTWISE(type, Formula, doc)                                      \
  LODFLOW_OPERATOR(type, ::lodflow::Binary<Formula>, ::lodflow::PlainGradient, doc); \
  LODFLOW_KERNELS(type, ::lodflow::Binary<Formula>, LODFLOW_NUMBER_TYPES);           \
  LODFLOW_GRADIENT(type, ::lodflow::BinaryGrad<Formula>, float, double)
