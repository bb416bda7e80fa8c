#include "operators/low_precision/half_operator.h"

namespace lodflow {
namespace {

struct ResidualNormBase : Operator {
  using Operator::Operator;
  InputSlot scale = Input("Scale", "A factor for each column.", kOptional);
  double epsilon = RequiredAttr<double>("epsilon", "ε.");
  double dropout_prob = Attr("dropout_prob", 0.0, "That of Branch, which is scaled up.");
  DataType type = RequiredAttr<DataType>("dtype", "That of Branch and HalfY.");

  cuda::ResidualNorm Of(Context& ctx, InputSlot x) const {
    const Dims& dims = ctx.DimsOf(x);
    return {.type = type,
            .rows = RowsOf(dims),
            .width = static_cast<int>(dims.back()),
            .x = ctx.Read<float>(x),
            .gain = ctx.ReadIfAny<float>(scale),
            .epsilon = static_cast<float>(epsilon),
            .dropout_prob = dropout_prob};
  }
};

struct ResidualNorm : ResidualNormBase {
  using ResidualNormBase::ResidualNormBase;
  InputSlot x = Input("X", "float32 rows.");
  InputSlot branch = Input("Branch", "16-bit rows, to be added.", kOptional);
  InputSlot bias = Input("Bias", "An offset for each column.", kOptional);
  OutputSlot sum = Output("Sum", "X + dropout(Branch).", kOptional);
  OutputSlot y = Output("Y", "Its layer norm.", kOptional);
  OutputSlot half_y = Output("HalfY", "The same in 16 bits.", kOptional);
  OutputSlot mask = Output("Mask", "As that of dropout.", kOptional);

  bool IsRandom() const override { return dropout_prob > 0; }

  void InferShape(Context& ctx) const override {
    if (ctx.Has(branch)) {
      ctx.ExpectShape(branch, type, ctx.DimsOf(x));
      ctx.ExpectAligned(branch, x);
    }
    ctx.ShareShape(x, sum);
    ctx.ShareShape(x, y);
    ctx.SetShape(half_y, type, ctx.DimsOf(x));
    ctx.ShareLoD(x, half_y);
    ctx.SetShape(mask, DataType::kUInt8, IsRandom() ? ctx.DimsOf(x) : Dims{0});
  }

  void Launch(Context& ctx, cuda::KernelChain& chain) const {
    cuda::ResidualNorm norm = Of(ctx, x);
    norm.branch = ReadHalves(ctx, branch);
    norm.offset = ctx.ReadIfAny<float>(bias);
    norm.sum = ctx.Write<float>(sum);
    norm.y = ctx.Write<float>(y);
    norm.half_y = ctx.WriteBytes(half_y);
    norm.mask = ctx.Write<uint8_t>(mask);
    if (IsRandom()) norm.random = ctx.NextRandom();
    cuda::Apply(chain, norm);
  }
};

struct ResidualNormGrad : ResidualNormBase {
  using ResidualNormBase::ResidualNormBase;
  InputSlot sum = Input("Sum", "From the forward operator.");
  InputSlot mask = Input("Mask", "From the forward operator.");
  InputSlot dsum = Input("Sum@GRAD", "The gradient of Sum.", kOptional | kUnsetIsZero);
  InputSlot dy = Input("Y@GRAD", "The gradient of Y.", kOptional | kUnsetIsZero);
  InputSlot dhalf_y = Input("HalfY@GRAD", "The gradient of HalfY.", kOptional | kUnsetIsZero);
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dbranch = Output("Branch@GRAD", "The gradient of Branch.", kOptional);
  std::array<OutputSlot, 2> dparameters = {Output("Scale@GRAD", "That of Scale.", kOptional),
                                           Output("Bias@GRAD", "That of Bias.", kOptional)};

  void InferShape(Context& ctx) const override {
    ctx.ShareShape(sum, dx);
    ctx.SetShape(dbranch, type, ctx.DimsOf(sum));
    ctx.ShareLoD(sum, dbranch);
    for (const OutputSlot slot : dparameters)
      ctx.SetShape(slot, DataType::kFloat32, {ctx.DimsOf(sum).back()});
  }

  void Launch(Context& ctx, cuda::KernelChain& chain) const {
    cuda::ResidualNorm norm = Of(ctx, sum);
    norm.mask = const_cast<uint8_t*>(ctx.Read<uint8_t>(mask));
    cuda::Differentiate(
        chain, norm,
        {ctx.ReadIfAny<float>(dsum), ctx.ReadIfAny<float>(dy), ReadHalves(ctx, dhalf_y),
         ctx.Write<float>(dx), ctx.WriteBytes(dbranch), WriteJoined(ctx, dparameters, norm.width)});
  }
};

LODFLOW_HALF_DIFFERENTIABLE(residual_norm, ResidualNorm, ResidualNormGrad,
                            "Dropout, a residual connection and a layer norm, in one pass.");

}  // namespace
}  // namespace lodflow
