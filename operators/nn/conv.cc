#include "operators/nn/conv.h"

#include "operators/common/internal.h"
#include "operators/fusion/fusion.h"
#include "platform/cpu/convolution.h"

namespace lodflow {

ConvBase::ConvBase(const OpDesc* desc, int axes)
    : Operator(desc),
      input(Input("Input", axes == 2 ? "Images, [count, channels, height, width]."
                                     : "Signals, [count, channels, width].")),
      filter(Input("Filter", axes == 2 ? "[filters, channels / groups, height, width]."
                                       : "[filters, channels / groups, width].")),
      window(*this, axes),
      dilations(window.Pair("dilations", Attr("dilations", std::vector<int64_t>(axes, 1),
                                              "The distances between a filter's cells."))),
      groups(Attr("groups", 1, "Each group of filters sees only its own group of channels.")) {
  LODFLOW_CHECK(groups > 0, "groups is {}; it must be positive", groups);
}

Dims ConvBase::OutDims(Context& ctx, const ConvGeometry& g) const {
  return window.DimsOf(g.in.count, ctx.DimsOf(filter)[0], g.down.stops, g.across.stops);
}

ConvGeometry ConvBase::Measure(Context& ctx) const {
  const Images in = window.ImagesOf(ctx.DimsOf(input));
  ctx.ExpectShape(filter, ctx.TypeOf(input), window.DimsOf(kUnknown, kUnknown, kUnknown, kUnknown));
  const Dims& f = ctx.DimsOf(filter);
  LODFLOW_CHECK(MayEqual(in.channels, Dims{f[1], groups}.Product()),
                "Input has {} channels, but Filter takes {} in each of {} group(s)", in.channels,
                f[1], groups);
  LODFLOW_CHECK(f[0] == kUnknown || f[0] % groups == 0, "cannot share {} filters among {} groups",
                f[0], groups);
  ConvGeometry g = {in, in,
                    window.SlideOn(0, in.height, f.rank() == 4 ? f[2] : 1, dilations[0], false),
                    window.SlideOn(1, in.width, f.back(), dilations[1], false), groups};
  g.out = window.ImagesOf(OutDims(ctx, g));
  return g;
}

ConvForward::ConvForward(const OpDesc* desc, int axes)
    : ConvBase(desc, axes),
      bias(Input("Bias", "[filters], which is added.", kOptional)),
      output(Output("Output", "A channel for each filter, with Input's LoD.")) {}

void ConvForward::InferShape(Context& ctx) const {
  const ConvGeometry g = Measure(ctx);
  if (ctx.Has(bias)) ctx.ExpectShape(bias, ctx.TypeOf(input), {g.out.channels});
  ctx.ShareShape(input, output, OutDims(ctx, g));
}

bool ConvForward::HasFastKernel(Context& ctx) const {
  return ctx.TypeOf(input) == DataType::kFloat32 && !window.channels_last();
}

void ConvForward::RunFastKernel(Context& ctx, const Expression* epilogue) const {
  const ConvGeometry g = Measure(ctx);
  Convolve({.images = g.in.count,
            .groups = groups,
            .channels = g.in.channels / groups,
            .filters = g.out.channels / groups,
            .down = g.down,
            .across = g.across,
            .x = ctx.Read<float>(input),
            .weights = ctx.Read<float>(filter),
            .memory_of_weights = &ctx.Input<Tensor>(filter).buffer(),
            .bias = ctx.ReadIfAny<float>(bias),
            .epilogue = epilogue,
            .y = ctx.Write<float>(output)},
           ctx.device().allocator(), ctx.device().threads);
}

namespace {

// compiler/passes/fuse_convolutions.h emits it.
template <int kAxes>
struct FusedConv : ConvForward {
  explicit FusedConv(const OpDesc* desc) : ConvForward(desc, kAxes) {}
  Fusion epilogue = Fusion::Decode(RequiredAttr<std::vector<int64_t>>("code", "A Fusion."));

  void Compute(Context& ctx) const { RunFastKernel(ctx, &epilogue.value); }
};
LODFLOW_INTERNAL_OPERATOR(fused_conv1d, FusedConv<1>, NotDifferentiable,
                          "A conv1d of float32 on the CPU, and a formula of its result.");
LODFLOW_INTERNAL_OPERATOR(fused_conv2d, FusedConv<2>, NotDifferentiable, "The same for conv2d.");

}  // namespace
}  // namespace lodflow
