#include "onnx/import/fusions.h"

#include <cmath>

namespace lodflow::onnx::importing {
namespace {

const Operation* ConvolutionOf(const Value& x) {
  const Operation* source = x.From(x.rank() == 3 ? "conv1d" : "conv2d");
  const bool constant = source != nullptr && source->Input("Filter").is_constant() &&
                        (!source->Input("Bias") || source->Input("Bias").is_constant());
  return constant ? source : nullptr;
}

// A constant as a vector for the axes [first, last) of x, if it is the same along all others.
Value AlongAxes(const Value& constant, const Value& x, int first, int last) {
  const int missing = x.rank() - constant.rank();
  if (!constant.is_constant() || constant.dtype() != x.dtype() || missing < 0 ||
      x.dims().Product(first, last) == kUnknown) {
    return {};
  }
  Integers shape(x.rank(), 1);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis >= first && axis < last) shape[axis] = x.size(axis);
    const int64_t size = axis < missing ? 1 : constant.size(axis - missing);
    if (size != 1 && size != shape[axis]) return {};
  }
  const auto is_finite = [](double number) { return std::isfinite(number); };
  return std::ranges::all_of(constant.reals(), is_finite)
             ? AsVector(Broadcast(constant, Constant(shape)))
             : Value();
}

// The operator again, with other weights.
Value Reweighted(const Value& x, const Value& weights, const Value& bias) {
  const Operation& source = *x.facts().source;
  const bool norm = source.type == "layer_norm";
  const std::string_view input = norm ? "X" : "Input";
  return Emitter::Current().Emit(
      source.type,
      {{input, source.Input(input)}, {norm ? "Scale" : "Filter", weights}, {"Bias", bias}},
      source.attrs, {norm ? "Y" : "Output"})[0];
}

Value ForEachFilterOrColumn(const Value& x, const Value& constant) {
  if (ConvolutionOf(x) != nullptr) return AlongAxes(constant, x, 1, 2);
  const Operation* norm = x.From("layer_norm");
  if (norm == nullptr) return {};
  return AlongAxes(constant, x, static_cast<int>(norm->Attr("begin_norm_axis").integers[0]),
                   x.rank());
}

// The first axis, if `mean` is one of `x` over its last axes, which it keeps.
std::optional<int64_t> FirstAxisOfMean(const Value& mean, const Value& x) {
  const Operation* source = mean.From("reduce_mean");
  if (source == nullptr || source->Input() != x || mean.rank() != x.rank()) return std::nullopt;
  const Integers& axes = source->Attr("dim").integers;
  return axes == Iota(axes[0], x.rank()) ? std::optional(axes[0]) : std::nullopt;
}

// √(mean((x - mean(x))²) + ε)
struct Deviation {
  static std::optional<Deviation> Of(const Value& value) {
    const Operation* root = value.From("sqrt");
    const Operation* sum = root != nullptr ? root->Input().From("scale") : nullptr;
    if (sum == nullptr || sum->Attr("scale").As<double>() != 1) return std::nullopt;
    const Operation* variance = sum->Input().From("reduce_mean");
    const Operation* square = variance != nullptr ? variance->Input().From("square") : nullptr;
    const Operation* difference =
        square != nullptr ? square->Input().From("elementwise_sub") : nullptr;
    if (difference == nullptr) return std::nullopt;
    const Value x = difference->Input("X"), mean = difference->Input("Y");
    const std::optional<int64_t> axis = FirstAxisOfMean(mean, x);
    if (!axis || axis != FirstAxisOfMean(sum->Input(), variance->Input())) return std::nullopt;
    return Deviation{x, mean, square->Input(), *axis, sum->Attr("bias").As<double>()};
  }
  static std::optional<Deviation> OfReciprocal(const Value& value) {
    const Operation* reciprocal = value.From("reciprocal");
    return reciprocal != nullptr ? Of(reciprocal->Input()) : std::nullopt;
  }

  Value Norm() const { return Normalized(x, axis, epsilon); }

  Value x, mean, centred;
  int64_t axis;
  double epsilon;
};

}  // namespace

Value FoldFactor(const Value& x, const Value& factor) {
  const Value each = ForEachFilterOrColumn(x, factor);
  if (!each) return {};
  const Operation& source = *x.facts().source;
  const Value bias = source.Input("Bias") ? source.Input("Bias") * each : Value();
  if (source.type == "layer_norm")
    return Reweighted(x, source.Input("Scale") ? source.Input("Scale") * each : each, bias);
  return Reweighted(x, source.Input("Filter") * Unsqueeze(each, Iota(1, x.rank())), bias);
}

Value FoldTerm(const Value& x, const Value& term) {
  const Value each = ForEachFilterOrColumn(x, term);
  if (!each) return {};
  const Operation& source = *x.facts().source;
  return Reweighted(x, source.Input(source.type == "layer_norm" ? "Scale" : "Filter"),
                    source.Input("Bias") ? source.Input("Bias") + each : each);
}

Value NormEndingInQuotient(const Value& a, const Value& b) {
  const std::optional<Deviation> deviation = Deviation::Of(b);
  return deviation && deviation->centred == a ? deviation->Norm() : Value();
}

Value NormEndingInProduct(const Value& a, const Value& b) {
  const std::optional<Deviation> deviation = Deviation::OfReciprocal(b);
  return deviation && deviation->centred == a ? deviation->Norm() : Value();
}

// Keras writes x × f + (beta - mean × f), where f is gamma over the deviation.
Value NormEndingInSum(const Value& a, const Value& b) {
  const Operation *scaled = a.From("elementwise_mul"), *offset = b.From("elementwise_sub");
  if (scaled == nullptr || offset == nullptr) return {};
  const Value f = scaled->Input("Y");
  const Operation *factor = f.From("elementwise_mul"),
                  *shift = offset->Input("Y").From("elementwise_mul");
  if (factor == nullptr || shift == nullptr || shift->Input("Y") != f) return {};
  const std::optional<Deviation> deviation = Deviation::OfReciprocal(factor->Input("X"));
  if (!deviation || deviation->x != scaled->Input("X") || deviation->mean != shift->Input("X"))
    return {};
  return Affine(deviation->Norm(), factor->Input("Y"), offset->Input("X"));
}

Value Normalized(const Value& x, int64_t axis, double epsilon) {
  return Emitter::Current().Emit("layer_norm", {{"X", x}},
                                 {{"begin_norm_axis", x.Axis(axis)}, {"epsilon", epsilon}},
                                 {"Y"})[0];
}

Value Affine(Value x, const Value& factor, const Value& term) {
  if (factor) {
    const Value folded = FoldFactor(x, factor);
    x = folded ? folded : x * factor;
  }
  const Value folded = term ? FoldTerm(x, term) : x;
  return folded ? folded : x + term;
}

}  // namespace lodflow::onnx::importing
