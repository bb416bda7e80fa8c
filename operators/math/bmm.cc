#include "framework/registry.h"

namespace lodflow {
namespace {

struct Bmm : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "[count, m, k], in float32 or float64.");
  InputSlot y = Input("Y", "[count, k, n].");
  OutputSlot out = Output("Out", "[count, m, n], with X's LoD.");

  void InferShape(Context& ctx) const override {
    const DataType type = ctx.TypeOf(x) == DataType::kFloat64 ? ctx.TypeOf(x) : DataType::kFloat32;
    const Dims& dims = ctx.DimsOf(x);
    ctx.ExpectShape(x, type, {kUnknown, kUnknown, kUnknown});
    ctx.ExpectShape(y, type, {dims[0], dims[2], kUnknown});
    ctx.ExpectAligned(y, x);
    ctx.SetShape(out, type, dims.With(2, ctx.DimsOf(y)[2]));
    ctx.ShareLoD(x, out);
  }

  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const int64_t m = dims[1], k = dims[2], n = ctx.DimsOf(y)[2];
    Product product = {
        ctx.TypeOf(x),      m, n, k, ctx.ReadBytes(x), false, ctx.ReadBytes(y), false,
        ctx.WriteBytes(out)};
    product.batch = {dims[0], m * k, k * n, m * n};
    if (dims[0] > 0) ctx.device().Multiply(product);
  }
};

void BmmGradient(GradientMaker& g) {
  g.Add({"matmul_v2_grad",
         {{"X", g.Input("X")}, {"Y", g.Input("Y")}, {"Out@GRAD", g.OutputGradient("Out")}},
         {{"X@GRAD", g.InputGradient("X")}, {"Y@GRAD", g.InputGradient("Y")}}});
}

LODFLOW_OPERATOR(bmm, Bmm, BmmGradient, "matmul_v2 for two equally long batches of matrices.");

}  // namespace
}  // namespace lodflow
