#include "framework/registry.h"
#include "operators/common/axis_loops.h"
#include "operators/common/overrides.h"
#include "operators/common/simd_kernel.h"
#include "platform/cpu/batch_norm.h"
#include "platform/expression.h"

namespace lodflow {
namespace {

struct BatchNormBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A tensor of at least two axes.");
  InputSlot scale = Input("Scale", "A factor for each channel.");
  bool channels_last =
      Choice("data_layout", {"NCHW", "NHWC", "AnyLayout"}, "NHWC has the channels last.") == 1;
  bool is_test = Attr("is_test", false, "Whether to use Mean and Variance, and leave them alone.");
  bool global = Attr("use_global_stats", false, "The same, for use in training.");
  bool trainable = Attr("trainable_statistics", false, "Whether to disregard is_test.");
  bool frozen = global || (is_test && !trainable);

  AxisSplit Channels(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    LODFLOW_CHECK(dims.rank() >= 2, "X needs an axis of rows and one of channels");
    return dims.Around(channels_last ? dims.rank() - 1 : 1);
  }

  void ExpectPerChannel(Context& ctx, std::initializer_list<InputSlot> slots) const {
    for (const InputSlot slot : slots) ctx.ExpectShape(slot, ctx.TypeOf(x), {Channels(ctx).count});
  }

  // One over the number of values in a channel.
  static double ShareOfEach(AxisSplit channels) {
    return 1 / std::max(1.0, static_cast<double>(channels.outer * channels.inner));
  }
};

struct BatchNorm : BatchNormBase {
  using BatchNormBase::BatchNormBase;
  InputSlot bias = Input("Bias", "An offset for each channel.");
  InputSlot mean = Input("Mean", "The running mean of each channel.");
  InputSlot variance = Input("Variance", "The running variance of each channel.");
  OutputSlot y = Output("Y", "The result, with X's shape and LoD.");
  // Frozen statistics are named but not bound, so that threads can share the model.
  unsigned running = kOptional | (frozen ? kSummary : 0U);
  OutputSlot mean_out =
      StateOutput("MeanOut", "The next value of Mean, in training.", mean, running);
  OutputSlot variance_out = StateOutput("VarianceOut", "The same for Variance.", variance, running);
  OutputSlot saved_mean = Output("SavedMean", "The mean that was used.", kOptional);
  OutputSlot saved_factor = Output("SavedVariance", "1 / √(variance + ε), as used.", kOptional);
  OutputSlot reserve = Output("ReserveSpace", "Left empty.", kOptional);
  double epsilon = Attr("epsilon", 1e-5, "ε.");
  Overridable<double> momentum{*this, "momentum", 0.9,
                               "The share of the running statistics that is kept.",
                               "MomentumTensor"};

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(frozen && !ctx.Wants(saved_mean) && !ctx.Wants(saved_factor) &&
                           !ctx.Wants(mean_out) && !ctx.Wants(variance_out) && !ctx.Wants(reserve));
  }

  void InferShape(Context& ctx) const override {
    ExpectPerChannel(ctx, {scale, bias, mean, variance});
    ctx.ShareShape(x, y);
    for (const OutputSlot slot : {mean_out, variance_out, saved_mean, saved_factor}) {
      ctx.ShareDim(mean, slot);
    }
    ctx.SetShape(reserve, ctx.TypeOf(x), {0});
  }

  // Measured from one of its values, the mean of a constant channel is exact. `work` is like X.
  template <class T>
  static void MomentsOf(Context& ctx, const T* in, AxisSplit channels, T* work, T* means,
                        T* variances) {
    if constexpr (kHasSimd<T>)
      return simd::ChannelMoments(ctx.device(), channels, in, means, variances);
    const int64_t pitch = channels.inner;
    ForEachAlong(
        ctx.device(), channels,
        LODFLOW_LAMBDA(int64_t i, int64_t c) { work[i] = in[i] - in[c * pitch]; });
    SumAround(ctx, work, channels, ShareOfEach(channels), means);
    if (channels.outer * channels.inner > 0) {
      ForEach(
          ctx.device(), channels.count, LODFLOW_LAMBDA(int64_t c) { means[c] += in[c * pitch]; });
    }
    ForEachAlong(
        ctx.device(), channels, LODFLOW_LAMBDA(int64_t i, int64_t c) {
          work[i] = (in[i] - means[c]) * (in[i] - means[c]);
        });
    SumAround(ctx, work, channels, ShareOfEach(channels), variances);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit channels = Channels(ctx);
    const T* in = ctx.Read<T>(x);
    T* out = ctx.Write<T>(y);
    const T* old_mean = ctx.Read<T>(mean);
    const T* old_variance = ctx.Read<T>(variance);
    const T* center = old_mean;
    const T* spread = old_variance;
    if (!frozen) {
      T* batch = ctx.Scratch<T>(2 * channels.count);
      center = batch;
      spread = batch + channels.count;
      MomentsOf(ctx, in, channels, out, batch, batch + channels.count);
    }

    // An empty batch says nothing about the statistics.
    const T kept = ctx.Input<Tensor>(x).numel() > 0 ? momentum.Get(ctx) : 1;
    const T eps = epsilon;
    T* new_mean = ctx.Write<T>(mean_out);
    T* new_variance = ctx.Write<T>(variance_out);
    T* used_mean = ctx.Write<T>(saved_mean);
    T* factor = ctx.WriteOrScratch<T>(saved_factor, channels.count);
    ForEach(
        ctx.device(), channels.count, LODFLOW_LAMBDA(int64_t c) {
          factor[c] = 1 / Sqrt(spread[c] + eps);
          if (used_mean != nullptr) used_mean[c] = center[c];
          if (new_mean != nullptr) new_mean[c] = kept * old_mean[c] + (1 - kept) * center[c];
          if (new_variance != nullptr) {
            new_variance[c] = kept * old_variance[c] + (1 - kept) * spread[c];
          }
        });

    const T* gain = ctx.Read<T>(scale);
    const T* offset = ctx.Read<T>(bias);
    ctx.WriteBytes(reserve);
    if constexpr (kHasSimd<T>)
      return simd::BatchNorm(ctx.device().threads, {channels, in, center, factor, gain}, offset,
                             out);
    ForEachAlong(
        ctx.device(), channels, LODFLOW_LAMBDA(int64_t i, int64_t c) {
          out[i] = (in[i] - center[c]) * (factor[c] * gain[c]) + offset[c];
        });
  }
};

// With n = (x - mean) factor, and sums over a channel:
//   dbias = Σ dy,  dscale = Σ dy n,  dx = scale factor (dy - (dbias + n dscale) / count)
// Frozen statistics do not depend on x, which drops the last term.
struct BatchNormGrad : BatchNormBase {
  using BatchNormBase::BatchNormBase;
  InputSlot saved_mean = Input("SavedMean", "From the forward operator.");
  InputSlot saved_factor = Input("SavedVariance", "From the forward operator.");
  InputSlot dout = Input("Y@GRAD", "The gradient of Y.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dscale = Output("Scale@GRAD", "The gradient of Scale.", kOptional);
  OutputSlot dbias = Output("Bias@GRAD", "The gradient of Bias.", kOptional);

  void InferShape(Context& ctx) const override {
    ExpectPerChannel(ctx, {scale, saved_mean, saved_factor});
    ctx.ExpectSameShape(dout, x);
    ctx.ShareShape(x, din);
    ctx.ShareDim(scale, dscale);
    ctx.ShareDim(scale, dbias);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit channels = Channels(ctx);
    const T* in = ctx.Read<T>(x);
    const T* dy = ctx.Read<T>(dout);
    const T* center = ctx.Read<T>(saved_mean);
    const T* factor = ctx.Read<T>(saved_factor);
    T* dx = ctx.WriteOrScratch<T>(din, ctx.Input<Tensor>(x).numel());
    T* dgain = ctx.WriteOrScratch<T>(dscale, channels.count);
    T* doffset = ctx.WriteOrScratch<T>(dbias, channels.count);
    const T* gain = ctx.Read<T>(scale);
    const T share = frozen ? 0 : ShareOfEach(channels);
    if constexpr (kHasSimd<T>)
      return simd::BatchNormGrad(ctx.device(), {channels, in, center, factor, gain}, share, dy,
                                 ctx.Wants(din) ? dx : nullptr, dgain, doffset);
    ForEachAlong(
        ctx.device(), channels, LODFLOW_LAMBDA(int64_t i, int64_t c) {
          dx[i] = MultiplyNoNan(dy[i], (in[i] - center[c]) * factor[c]);
        });
    SumAround(ctx, dx, channels, 1, dgain);
    SumAround(ctx, dy, channels, 1, doffset);
    if (!ctx.Wants(din)) return;

    ForEachAlong(
        ctx.device(), channels, LODFLOW_LAMBDA(int64_t i, int64_t c) {
          const T normal = (in[i] - center[c]) * factor[c];
          dx[i] =
              gain[c] * factor[c] * (dy[i] - MultiplyNoNan(share, doffset[c] + normal * dgain[c]));
        });
  }
};

LODFLOW_DIFFERENTIABLE(
    batch_norm, BatchNorm, BatchNormGrad,
    "(x - mean) / √(variance + ε) × Scale + Bias, for each channel. Training uses the "
    "batch's statistics, and moves the running ones towards them.");

}  // namespace
}  // namespace lodflow
