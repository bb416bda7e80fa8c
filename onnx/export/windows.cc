// Convolutions and pools over images and signals.
#include <algorithm>

#include "framework/paddle2.h"
#include "onnx/export/families.h"

namespace lodflow::onnx::exporting {
namespace {

// Each list has an item for each axis along which the window moves.
struct Sliding {
  Integers sizes;
  Integers stops;
  Integers kernel;
  Integers strides;
  Integers dilations;
};

// One number for both ends of each axis, or else the start and the end of one axis after another.
int64_t PaddingAt(const Integers& paddings, size_t axes, size_t axis, size_t end) {
  return paddings.size() == axes ? paddings[axis] : paddings[2 * axis + end];
}

// ONNX rounds the number of stops down. Where the sizes are known, the padding that the stops
// reach is therefore written out, which covers both SAME and `ceil_mode`.
Attributes WindowAttributes(Call& op, Sliding s, const Integers& paddings, bool rounds_up) {
  const std::string algorithm = op.Text("padding_algorithm");
  const bool same = algorithm.starts_with("SAME");
  const size_t axes = s.sizes.size();
  if (algorithm == "SAME") s.dilations.assign(axes, 1);
  const bool dilated = s.dilations != Integers(axes, 1);
  Attributes attributes = {{"kernel_shape", s.kernel}, {"strides", s.strides}};
  if (dilated) attributes["dilations"] = s.dilations;

  Integers pads(2 * axes);
  for (size_t i = 0; i < axes; ++i) {
    int64_t &before = pads[i], &after = pads[axes + i];
    if (algorithm == "EXPLICIT") {
      before = PaddingAt(paddings, axes, i, 0);
      after = PaddingAt(paddings, axes, i, 1);
    }
    if (!same && (!rounds_up || s.strides[i] == 1)) continue;
    const bool known = s.sizes[i] != kUnknown;
    if (!known && s.strides[i] > 1) {
      LODFLOW_CHECK(same && !dilated && s.strides[i] <= s.kernel[i],
                    "with this padding or ceil_mode on an axis of any size");
      attributes["auto_pad"] = algorithm == "SAME" ? "SAME_UPPER" : algorithm;
      return attributes;
    }
    const int64_t beyond_last_stop = known ? (s.stops[i] - 1) * s.strides[i] + 1 - s.sizes[i] : 0;
    const int64_t total =
        std::max<int64_t>(beyond_last_stop + (s.kernel[i] - 1) * s.dilations[i], 0);
    if (same) before = (total + (algorithm == "SAME_LOWER" ? 1 : 0)) / 2;
    after = std::max(after, total - before);
  }
  attributes["pads"] = pads;
  return attributes;
}

void Convolve(Emitter& g, Call& op) {
  const Value &x = op.In("Input"), &filter = op.In("Filter");
  const Channels channels(op.Text("data_format"), x.rank());
  const Integers kernel(filter.dims.begin() + 2, filter.dims.end());
  LODFLOW_CHECK(std::ranges::count(kernel, kUnknown) == 0, "with filters of any size");
  const Sliding sliding = {channels.Extent(x.dims), channels.Extent(op.Result("Output").dims),
                           kernel, op.Ints("strides"), op.Ints("dilations")};
  Attributes attributes = WindowAttributes(op, sliding, op.Ints("paddings"), false);
  attributes["group"] = op.Int("groups");
  const Names inputs = {channels.ToFirst(g, x), filter.name, op.IfAny("Bias")};
  op.Set("Output", channels.Back(g, g.Add("Conv", inputs, attributes)[0]));
}

// With `even`, an average counts no more padding at the end of an axis than there is at its start.
Wire Pooled(Emitter& g, Call& op, WireView x, const Sliding& sliding, const Integers& paddings,
            bool even) {
  const bool max = op.Text("pooling_type") == "max", rounds_up = op.Flag("ceil_mode");
  const bool counts_padding = !op.Flag("exclusive") && !max;
  Attributes attributes = WindowAttributes(op, sliding, paddings, rounds_up);
  bool uneven = attributes.contains("auto_pad");
  for (size_t axes = sliding.kernel.size(), i = 0; attributes.contains("pads") && i < axes; ++i) {
    const Integers& pads = std::get<Integers>(attributes["pads"]);
    LODFLOW_CHECK(std::max(pads[i], pads[axes + i]) < sliding.kernel[i],
                  "with padding as wide as the window");
    uneven |= pads[axes + i] > pads[i];
  }
  if (max) return g.Add("MaxPool", {Wire(x)}, attributes)[0];
  LODFLOW_CHECK(!counts_padding || !(rounds_up || (even && uneven)),
                "for an average that counts only some of the padding");
  LODFLOW_CHECK(!attributes.contains("dilations"), "for an average with dilation");
  attributes["count_include_pad"] = counts_padding ? 1 : 0;
  return g.Add("AveragePool", {Wire(x)}, attributes)[0];
}

// Equal windows that tile the image.
Wire PooledAdaptively(Emitter& g, Call& op, WireView x, const Sliding& sliding) {
  op.Ignore({"padding_algorithm", "ceil_mode", "exclusive"});
  const bool max = op.Text("pooling_type") == "max";
  if (sliding.stops == Integers{1, 1}) return g(max ? "GlobalMaxPool" : "GlobalAveragePool", {x});
  Integers kernel;
  for (const int i : {0, 1}) {
    LODFLOW_CHECK(sliding.sizes[i] != kUnknown && sliding.sizes[i] % sliding.stops[i] == 0,
                  "with adaptive windows of unequal sizes");
    kernel.push_back(sliding.sizes[i] / sliding.stops[i]);
  }
  return g(max ? "MaxPool" : "AveragePool", {x}, {{"kernel_shape", kernel}, {"strides", kernel}});
}

void Pool2d(Emitter& g, Call& op) {
  const bool even = op.Int(kPaddleVersion) >= kPaddle20;
  const Channels channels(op.Text("data_format"), 4);
  const Wire x = channels.ToFirst(g, op.In());
  const Sliding sliding = {channels.Extent(op.In().dims),
                           channels.Extent(op.Result().dims),
                           op.Ints("ksize"),
                           op.Ints("strides"),
                           {1, 1}};
  const Integers paddings = op.Ints("paddings");
  const bool global = op.Flag("global_pooling"), adaptive = op.Flag("adaptive");
  op.Set(channels.Back(g, global || adaptive ? PooledAdaptively(g, op, x, sliding)
                                             : Pooled(g, op, x, sliding, paddings, even)));
}

// The axis goes last, and a new one in front of it is the only channel.
void Pool1d(Emitter& g, Call& op) {
  const Value& x = op.In();
  const int axis = x.dims.Axis(op.Int("axis")), last = x.rank() - 1;
  Integers order = AxesBetween(0, x.rank());
  std::swap(order[axis], order[last]);
  const Wire moved = g.Transpose(x, order);
  const Sliding sliding = {{x.dims[axis]},
                           {op.Result().dims[axis]},
                           {op.Int("ksize")},
                           {op.Int("stride")},
                           {op.Int("dilation")}};
  const Wire lines = g.Unsqueeze(g("Flatten", {moved}, {{"axis", last}}), {1});
  const Wire pooled = Pooled(g, op, lines, sliding, op.Ints("paddings"), false);
  const Wire shape = g.Concat({g("Shape", {moved}, {{"end", last}}), g.Size(pooled, 2)}, 0);
  op.Set(g.Transpose(g("Reshape", {pooled, shape}, {{"allowzero", 1}}), order));
}

constexpr Translation kWindows[] = {
    {"conv1d", Convolve}, {"conv2d", Convolve}, {"depthwise_conv2d", Convolve},
    {"pool1d", Pool1d},   {"pool2d", Pool2d},
};

}  // namespace

Translations Windows() { return kWindows; }

}  // namespace lodflow::onnx::exporting
