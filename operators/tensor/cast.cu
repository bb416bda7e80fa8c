#include "framework/registry.h"
#include "operators/tensor/convert.h"

namespace lodflow {
namespace {

template <class From>
void Cast(Context& ctx, InputSlot from, OutputSlot to) {
  const auto& in = ctx.Input<Tensor>(from);
  if (ctx.Output<Tensor>(to)->dtype() == in.dtype()) return ctx.Share(in, to);
  VisitType(ctx.Output<Tensor>(to)->dtype(), [&]<class To>(To) {
    ConvertAll(ctx.device(), in.data<From>(), ctx.Write<To>(to), in.numel());
  });
}

struct CastOp : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The result, with X's shape and LoD.");
  DataType dtype = RequiredAttr<DataType>("out_dtype", "The type of the result.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}); }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, dtype, ctx.DimsOf(x));
    ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    Cast<T>(ctx, x, out);
  }
};

// It takes the type from X, since `in_dtype` may be missing or wrong.
struct CastGrad : Operator {
  using Operator::Operator;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  InputSlot x = Input("X", "The forward input.", kShapeOnly);
  OutputSlot dx = Output("X@GRAD", "Out@GRAD in X's type.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(dout), ctx.DimsOf(x));
    ctx.ShareShape(x, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    Cast<T>(ctx, dout, dx);
  }
};

LODFLOW_OPERATOR(cast, CastOp, PlainGradient, "Converts elements to another type, as C++ does.");
LODFLOW_KERNELS(cast, CastOp, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(cast, CastGrad, float16, bfloat16, float, double);

}  // namespace
}  // namespace lodflow
