// Operators along an axis or several: sums, extremes and softmax.
#include <cmath>

#include "onnx/import/translation.h"

namespace lodflow::onnx::importing {
namespace {

// Reduces the node's axes of a tensor with an operator, and keeps them.
using Reducer = std::function<Value(const char* type, const Value& x)>;

// An axis is split in two, of which one has the size 1. The other is the one to reduce, if it is
// among those that a run names.
Value ReduceWhere(const Value& mask, const char* type, Value x) {
  for (int axis = 0; axis < mask.size(0); ++axis) {
    const Value named = Slice(mask, 0, axis, axis + 1), shape = Shape(x), size = SizeOf(x, axis);
    const Value split =
        Concat({Slice(shape, 0, 0, axis), Where(named, size, Like(size, 1)),
                Where(named, Like(size, 1), size), Slice(shape, 0, axis + 1, kToTheEnd)});
    x = Reduce(type, Reshape(x, split), {axis}, false);
  }
  return x;
}

Translation Reduction(std::string_view name,
                      Value (*formula)(const Value& x, const Reducer& reduce)) {
  return {name, 2, "axes keepdims noop_with_empty_axes", [formula](N n) {
            const Value x = n[0].dtype() == DataType::kBool ? n[0] : Widened(n[0]);
            Value axes = n.InputOr(1, "axes");
            if (!axes || axes.numel() == 0)
              axes = Constant(Iota(0, n.Flag("noop_with_empty_axes") ? 0 : x.rank()));
            const Value result = formula(x, [&](const char* type, const Value& terms) {
              if (axes.is_constant()) return Reduce(type, terms, axes.integers());
              return ReduceWhere(AxisMask(AsVector(axes), x.rank()), type, terms);
            });
            return Cast(n.Flag("keepdims", true) ? result : Squeeze(result, AsVector(axes)),
                        n[0].dtype());
          }};
}

Value LogSumExp(const Value& x, const Reducer& reduce) {
  const Value largest = reduce("reduce_max", x);
  const Value shift =
      IsFloat(x.dtype()) ? Where(Abs(largest) < HUGE_VAL, largest, Like(x, 0)) : largest;
  return Apply("log", reduce("reduce_sum", Apply("exp", x - shift))) + shift;
}

Value PositionOfBest(const char* type, const Value& x, int axis) {
  return Emit(type, {{"X", Widened(x)}}, {{"axis", axis}, {"keepdims", true}});
}

auto ArgBest(const char* type) {
  return [type](N n) {
    const int axis = n[0].Axis(n.Int("axis", 0));
    const Value position =
        n.Flag("select_last_index")
            ? SizeOf(n[0], axis) - 1 -
                  PositionOfBest(type, Slice(n[0], axis, -1, kToTheStart, -1), axis)
            : PositionOfBest(type, n[0], axis);
    return n.Flag("keepdims", true) ? position : Squeeze(position, Integers{axis});
  };
}

// Before opset 13, these take all axes from `axis` on as one.
auto AlongRows(Value (*function)(const Value& x, int axis)) {
  return [function](N n) {
    const Value x = n[0];
    const int axis = x.Axis(n.Int("axis", n.opset() >= 13 ? -1 : 1));
    if (n.opset() >= 13 || axis == x.rank() - 1) return function(x, axis);
    return Reshape(function(Flatten(x, axis, x.rank() - axis), axis), Shape(x));
  };
}

Value Hardmax(const Value& x, int axis) {
  const Value positions = Unsqueeze(Arange(SizeOf(x, axis)), Iota(1, x.rank() - axis));
  return Cast(Equal(PositionOfBest("arg_max", x, axis), positions), x.dtype());
}

Values TranslateTopK(N n) {
  const Values best = Emitter::Current().Emit(
      "top_k_v2", {{"X", Widened(n[0])}, {"K", AsScalar(n.InputOr(1, "k"))}},
      {{"axis", n[0].Axis(n.Int("axis", -1))}, {"largest", n.Flag("largest", true)}},
      {"Out", "Indices"});
  return {Cast(best[0], n[0].dtype()), best[1]};
}

Value TranslateCumSum(N n) {
  const Value x = Widened(n[0]), axis = AsScalar(n[1]);
  const auto along = [&](int64_t at) {
    return Emit(
        "cumsum", {{"X", x}},
        {{"axis", x.Axis(at)}, {"exclusive", n.Flag("exclusive")}, {"reverse", n.Flag("reverse")}});
  };
  if (axis.is_constant()) return Cast(along(axis.integers()[0]), n[0].dtype());
  const Value named = AxisMask(AsVector(axis), x.rank());
  Value sums = x;
  for (int at = 0; at < x.rank(); ++at) sums = Where(Take(named, at), along(at), sums);
  return Cast(sums, n[0].dtype());
}

auto OverSpace(const char* type) {
  return [type](N n) { return Reduce(type, n[0], Iota(2, n[0].rank())); };
}

}  // namespace

Translations ReductionTranslations() {
  using X = const Value&;
  using R = const Reducer&;
  return {
      {"ArgMax", 1, "axis keepdims select_last_index", ArgBest("arg_max")},
      {"ArgMin", 1, "axis keepdims select_last_index", ArgBest("arg_min")},
      {"CumSum", 2, "exclusive reverse", TranslateCumSum},
      {"GlobalAveragePool", 1, "", OverSpace("reduce_mean")},
      {"GlobalMaxPool", 1, "", OverSpace("reduce_max")},
      {"Hardmax", 1, "axis", AlongRows(Hardmax)},
      {"LogSoftmax", 1, "axis",
       AlongRows([](X x, int axis) { return Softmax(x, axis, "log_softmax"); })},
      Reduction("ReduceL1", [](X x, R reduce) { return reduce("reduce_sum", Abs(x)); }),
      Reduction("ReduceL2",
                [](X x, R reduce) { return Apply("sqrt", reduce("reduce_sum", x * x)); }),
      Reduction("ReduceLogSum",
                [](X x, R reduce) { return Apply("log", reduce("reduce_sum", x)); }),
      Reduction("ReduceLogSumExp", LogSumExp),
      Reduction("ReduceMax", [](X x, R reduce) { return reduce("reduce_max", x); }),
      Reduction("ReduceMean", [](X x, R reduce) { return reduce("reduce_mean", x); }),
      Reduction("ReduceMin", [](X x, R reduce) { return reduce("reduce_min", x); }),
      Reduction("ReduceProd", [](X x, R reduce) { return reduce("reduce_prod", x); }),
      Reduction("ReduceSum", [](X x, R reduce) { return reduce("reduce_sum", x); }),
      Reduction("ReduceSumSquare", [](X x, R reduce) { return reduce("reduce_sum", x * x); }),
      {"Softmax", 1, "axis", AlongRows([](X x, int axis) { return Softmax(x, axis); })},
      // A sorted result also serves where none was asked for.
      {"TopK", 2, "axis k largest sorted", TranslateTopK},
  };
}

}  // namespace lodflow::onnx::importing
