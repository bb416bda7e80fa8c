// Operators that slide a window: convolutions, pools and resizing.
#include "onnx/import/translation.h"
#include "operators/nn/window.h"

namespace lodflow::onnx::importing {
namespace {

// The attributes that have an entry for each axis after the channels.
struct Sliding {
  explicit Sliding(N n) : axes(n[0].rank() - 2) {
    LODFLOW_CHECK(axes >= 1, "its input has the shape {}, with no axis after the channels",
                  n[0].dims());
    strides = List(n, "strides", axes, 1);
    dilations = List(n, "dilations", axes, 1);
    pads = List(n, "pads", 2 * axes, 0);
    algorithm = n.Choice("auto_pad", {"NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"});
    if (algorithm == "NOTSET" || algorithm.empty()) algorithm = "EXPLICIT";
  }

  static Integers List(N n, const char* name, int count, int64_t least) {
    Integers values = n.Ints(name, Integers(count, least));
    CheckWindowSizes(name, values, count, least);
    return values;
  }

  int axes;
  Integers strides, dilations;
  Integers pads;  // All the starts, and then all the ends.
  std::string algorithm;
};

void CheckFilter(N n, const Sliding& s) {
  if (s.axes > 2) throw Unsupported{"more than two axes"};
  LODFLOW_CHECK(n[1].rank() == n[0].rank(), "its weights have the shape {}, for an input of {}",
                n[1].dims(), n[0].dims());
  const Integers kernel(n[1].dims().begin() + 2, n[1].dims().end());
  LODFLOW_CHECK(MayEqual(Dims(n.Ints("kernel_shape", kernel)), Dims(kernel)),
                "kernel_shape is not that of its weights");
}

Value Convolved(const Value& x, const Value& filter, const Value& bias, const Sliding& s,
                int64_t groups) {
  Integers paddings;
  for (int i = 0; i < s.axes; ++i) paddings.insert(paddings.end(), {s.pads[i], s.pads[s.axes + i]});
  const Value y = Emitter::Current().Emit(
      s.axes == 1 ? "conv1d" : "conv2d",
      {{"Input", Widened(x)}, {"Filter", Widened(filter)}, {"Bias", Widened(bias)}},
      {{"strides", s.strides},
       {"dilations", s.dilations},
       {"paddings", paddings},
       {"padding_algorithm", s.algorithm},
       {"groups", groups}},
      {"Output"})[0];
  return Cast(y, x.dtype());
}

Value TranslateConv(N n) {
  const Sliding sliding(n);
  CheckFilter(n, sliding);
  return Convolved(n[0], n[1], n[2], sliding, n.Int("group", 1));
}

// What a ConvTranspose cuts from each end of an axis. The end's may be negative.
std::pair<int64_t, int64_t> CropOf(N n, const Sliding& s, int i) {
  const int64_t extra = Sliding::List(n, "output_padding", s.axes, 0)[i];
  if (!n.Has("output_shape") && !s.algorithm.starts_with("SAME")) {
    return s.algorithm == "VALID" ? std::pair<int64_t, int64_t>(0, -extra)
                                  : std::pair(s.pads[i], s.pads[s.axes + i] - extra);
  }
  int64_t total = (n[1].size(2 + i) - 1) * s.dilations[i] + 1 + extra - s.strides[i];
  if (n.Has("output_shape")) {
    const Integers shape = n.Ints("output_shape");
    LODFLOW_CHECK(std::ssize(shape) >= s.axes, "output_shape is too short");
    if (n[0].size(2 + i) == kUnknown)
      throw Unsupported{"output_shape for an input whose size varies"};
    total += n[0].size(2 + i) * s.strides[i] - shape.end()[i - s.axes];
  }
  const int64_t before =
      total < 0 ? 0 : (s.algorithm == "SAME_UPPER" ? total / 2 : total - total / 2);
  return {before, total - before - extra};
}

// Along `axis`, splits a size into [size / parts, parts].
Value Unflatten(const Value& x, int axis, int64_t parts) {
  Integers shape(x.dims().begin(), x.dims().end());
  shape[axis] /= parts;
  shape.insert(shape.begin() + axis + 1, parts);
  return Reshape(x, Constant(shape));
}

// An ordinary convolution computes each remainder r of a position under the stride s as a channel
// of its own: y[q s + r] = Σ x[q - j] w[j s + r]. Those channels are then interleaved (sub-pixel
// convolution), so that no zeros are multiplied.
Value TranslateConvTranspose(N n) {
  const Sliding given(n);
  CheckFilter(n, given);
  if (n[1].numel() == kUnknown) throw Unsupported{"weights whose shape varies"};
  const int64_t groups = n.Int("group", 1), filters = n[1].size(1) * groups;
  LODFLOW_CHECK(groups > 0 && n[1].numel() > 0 && n[1].size(0) % groups == 0,
                "its weights {} do not make {} groups", n[1].dims(), groups);
  const Value none = Constant(Integers{0});
  Value w = Flatten(MoveAxis(Unflatten(n[1], 0, n[1].size(0) / groups), 2, 1), 0, 2);
  Value bias = n[2];
  Sliding s = given;
  s.algorithm = "EXPLICIT";
  std::vector<std::pair<int64_t, int64_t>> crops;
  for (int i = 0, axis = 2; i < s.axes; ++i, ++axis) {
    const int64_t stride = std::exchange(s.strides[i], 1);
    int64_t span = (w.size(axis) - 1) * s.dilations[i] + 1;
    const auto pad_end = [&](const Value& x, int at, int64_t size) {
      return PadWith(x, at, none, Constant(Integers{size}), Like(x, 0));
    };
    auto [before, after] = CropOf(n, given, i);
    if (stride > 1) {
      w = Flatten(pad_end(Unflatten(w, axis, 1), axis + 1, std::exchange(s.dilations[i], 1) - 1),
                  axis, 2);
      const int64_t missing = (stride - span % stride) % stride;
      w = pad_end(Slice(w, axis, 0, span), axis, missing);
      w = Flatten(MoveAxis(Unflatten(w, axis, stride), axis + 1, 1), 0, 2);
      if (bias)
        bias = AsVector(Broadcast(Unsqueeze(bias, Integers{1}), Constant(Integers{stride})));
      after += missing;
      span = w.size(axis);
    }
    w = Slice(w, axis, -1, kToTheStart, -1);
    // Whole strides of a crop are not computed at all.
    const auto padding = [&](int64_t& crop) {
      const int64_t whole =
          std::min(crop >= 0 ? crop / stride : -((stride - 1 - crop) / stride), span - 1);
      crop -= whole * stride;
      return span - 1 - whole;
    };
    s.pads[i] = padding(before);
    s.pads[s.axes + i] = padding(after);
    crops.emplace_back(before, after);
  }
  Value y = Convolved(n[0], w, bias, s, groups);
  for (int i = s.axes - 1; i >= 0; --i) {
    if (const int64_t stride = given.strides[i]; stride > 1) {
      const int64_t channels = filters * Dims(std::span(given.strides).first(i)).Product();
      const Value shape = Concat(
          {SizeOf(y, 0), Constant(Integers{channels, stride}), Slice(Shape(y), 0, 2, kToTheEnd)});
      y = Flatten(MoveAxis(Reshape(y, shape), 2, 3 + i), 2 + i, 2);
    }
    y = Slice(y, 2 + i, crops[i].first, crops[i].second > 0 ? -crops[i].second : kToTheEnd);
  }
  return y;
}

// A maximum can be taken before such an activation, which then has fewer elements.
const Operation* RisingActivationOf(const Value& x) {
  const Operation* leaky = x.From("leaky_relu");
  return leaky != nullptr && leaky->Attr("alpha").As<double>() > 0 ? leaky : x.From("relu");
}

auto Pooling(const char* type) {
  return [type](N n) {
    const Sliding s(n);
    const Integers kernel = n.Ints("kernel_shape");
    CheckWindowSizes("kernel_shape", kernel, s.axes, 1);
    const Operation* activation =
        type == std::string_view("max") && n.IsOnlyUse(0) ? RisingActivationOf(n[0]) : nullptr;
    Value x = activation != nullptr ? activation->Input() : n[0];
    x = IsFloat(x.dtype()) ? Widened(x) : Cast(x, DataType::kFloat32);
    for (int i = 0; i < s.axes; ++i) {
      const Integers paddings = {s.pads[i], s.pads[s.axes + i]};
      if (kernel[i] == 1 && s.strides[i] == 1 && paddings == Integers{0, 0}) continue;
      x = Emit("pool1d", {{"X", x}},
               {{"axis", 2 + i},
                {"pooling_type", type},
                {"ksize", kernel[i]},
                {"stride", s.strides[i]},
                {"dilation", s.dilations[i]},
                {"paddings", paddings},
                {"padding_algorithm", s.algorithm},
                {"ceil_mode", n.Flag("ceil_mode")},
                {"exclusive", !n.Flag("count_include_pad")}});
    }
    return Cast(activation != nullptr ? Apply(activation->type, x, activation->attrs) : x,
                n[0].dtype());
  };
}

// Each list has an entry for each of `axes`, or is null.
Value Resampled(const Value& input, const Integers& axes, const Value& scales, const Value& sizes,
                const Value& region, OpDesc::Attributes attrs) {
  const auto count = std::ssize(axes);
  for (const Value& list : {scales, sizes})
    LODFLOW_CHECK(!list || MayEqual(list.numel(), count),
                  "it must have a scale or a size for each axis");
  LODFLOW_CHECK(scales || sizes, "it has neither scales nor sizes");
  Value x = IsFloat(input.dtype()) ? Widened(input) : Cast(input, DataType::kFloat64);
  attrs.emplace_back("axis", 0);
  for (int64_t i = 0; i < count; ++i) {
    const auto at = [](const Value& list, int64_t k) { return list ? Take(list, k) : Value(); };
    const Value scale = at(scales, i), size = at(sizes, i);
    if (!region && (scale ? scale.IsAll(1) : size.IsAll(static_cast<double>(x.size(axes[i])))))
      continue;
    attrs.back().second = x.Axis(axes[i]);
    x = Emit("resample",
             {{"X", x},
              {"Scale", scale},
              {"Size", size},
              {"Start", at(region, i)},
              {"End", at(region, count + i)}},
             attrs);
  }
  return Cast(x, input.dtype());
}

Value TranslateUpsample(N n) {
  return Resampled(n[0], Iota(0, n[0].rank()), n.InputOr(1, "scales"), {}, {},
                   {{"mode", n.Choice("mode", {"nearest", "linear"})},
                    {"coordinates", "asymmetric"},
                    {"rounding", "floor"}});
}

Value TranslateResize(N n) {
  if (n.opset() <= 10) return TranslateUpsample(n);
  const auto unless_empty = [](const Value& list) {
    return list && list.numel() != 0 ? list : Value();
  };
  const Integers axes = n.Ints("axes", Iota(0, n[0].rank()));
  Value sizes = unless_empty(n[3]), scales = sizes ? Value() : unless_empty(n[2]);
  const std::string policy =
      n.Choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (sizes && policy != "stretch") {
    const Value old = Cast(Take(Shape(n[0]), Constant(axes)), DataType::kFloat64);
    const Value ratios = Cast(sizes, DataType::kFloat64) / old;
    scales = Broadcast(Reduce(policy == "not_larger" ? "reduce_min" : "reduce_max", ratios, {0}),
                       Shape(old));
    sizes = Cast(scales * old + 0.5, DataType::kInt64);
  }
  const auto coordinates = n.Get<std::string>("coordinate_transformation_mode", "half_pixel");
  return Resampled(n[0], axes, scales, sizes, coordinates == "tf_crop_and_resize" ? n[1] : Value(),
                   {{"mode", n.Choice("mode", {"nearest", "linear", "cubic"})},
                    {"coordinates", coordinates},
                    {"rounding", n.Get<std::string>("nearest_mode", "round_prefer_floor")},
                    {"cubic_coefficient", n.Float("cubic_coeff_a", -0.75)},
                    {"antialias", n.Flag("antialias")},
                    {"exclude_outside", n.Flag("exclude_outside")},
                    {"outside_value", n.Float("extrapolation_value", 0)}});
}

}  // namespace

Translations WindowTranslations() {
  return {
      {"AveragePool", 1, "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
       Pooling("avg")},
      {"Conv", 3, "auto_pad dilations group kernel_shape pads strides", TranslateConv},
      {"ConvTranspose", 3,
       "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
       TranslateConvTranspose},
      // storage_order applies only to the output Indices.
      {"MaxPool", 1, "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
       Pooling("max")},
      {"Resize", 4,
       "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside "
       "extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
       TranslateResize},
      {"Upsample", 2, "mode scales", TranslateUpsample},
  };
}

}  // namespace lodflow::onnx::importing
