#include "operators/common/internal.h"
#include "platform/cpu/narrow_gemm.h"

namespace lodflow {
namespace {

struct NarrowFullyConnected : Operator {
  using Operator::Operator;
  InputSlot input = Input("Input", "float32 rows, along the last axis.");
  InputSlot w = Input("W", "The weights, [columns, width].");
  InputSlot bias = Input("Bias", "A value for each column of the result.", kOptional);
  OutputSlot out = Output("Out", "Input's leading axes and then the width, with Input's LoD.");
  bool transposed = Attr("transposed", false, "Whether W is [width, columns].");
  bool int8 = Choice("operands", {"bfloat16", "int8"}, "What Input and W are rounded to.") == 1;
  int activation =
      Choice("activation", {"", "sigmoid", "tanh", "relu", "gelu"}, "What is applied last.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({input}); }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(input);
    const int last = dims.rank() - 1;
    ctx.ExpectType(input, DataType::kFloat32);
    ctx.ExpectShape(w, DataType::kFloat32, Dims{kUnknown, kUnknown}.With(transposed, dims[last]));
    ctx.ShareShape(input, out, dims.With(last, ctx.DimsOf(w)[!transposed]));
  }

  void Compute(Context& ctx) const {
    constexpr int kGelu = 4;
    const auto& weights = ctx.Input<Tensor>(w);
    const Dims& dims = ctx.DimsOf(input);
    Product gemm = {DataType::kFloat32,          dims.Product(0, dims.rank() - 1),
                    weights.dims()[!transposed], weights.dims()[transposed],
                    ctx.ReadBytes(input),        false,
                    weights.raw_data(),          transposed,
                    ctx.WriteBytes(out),         &weights.buffer()};
    gemm.bias = ctx.ReadIfAny<float>(bias);
    if (activation != kGelu) gemm.activation = static_cast<Activation>(activation);
    NarrowGemm((int8 ? Int8Kernels() : BFloat16Kernels()).front(), gemm, activation == kGelu,
               ctx.device().allocator(), ctx.device().threads);
  }
};
LODFLOW_INTERNAL_OPERATOR(narrow_fc, NarrowFullyConnected, NotDifferentiable,
                          "As fc, on the CPU, with operands of int8 or bfloat16.");

}  // namespace
}  // namespace lodflow
