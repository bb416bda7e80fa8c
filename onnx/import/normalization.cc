#include "onnx/import/fusions.h"
#include "onnx/import/translation.h"

namespace lodflow::onnx::importing {
namespace {

double EpsilonOf(N n) { return n.Float("epsilon", 1e-5); }

// The input, in the type in which the node computes its statistics.
Value Stashed(N n) {
  const bool in_double = n.Type("stash_type", DataType::kFloat32) == DataType::kFloat64;
  return in_double ? Cast(n[0], DataType::kFloat64) : Widened(n[0]);
}

Value ForChannels(const Value& vector, const Value& x) {
  return Unsqueeze(Cast(vector, x.dtype()), Iota(1, x.rank() - 1));
}

Values TranslateBatchNormalization(N n) {
  const Value x = Widened(n[0]);
  Value mean = ForChannels(n[3], x), variance = ForChannels(n[4], x);
  Values results(1);
  if (n.Flag("training_mode")) {
    Integers others = Iota(1, x.rank());
    others.at(0) = 0;
    mean = Reduce("reduce_mean", x, others);
    variance = Reduce("reduce_mean", (x - mean) * (x - mean), others);
    const double momentum = n.Float("momentum", 0.9);
    for (const auto& [old, now] : {std::pair(n[3], mean), std::pair(n[4], variance)})
      results.push_back(old * momentum + Cast(AsVector(now), old.dtype()) * (1 - momentum));
  }
  if (!n.Flag("spatial", true)) throw Unsupported{"spatial=0"};
  const Value factor = ForChannels(n[1], x) / Apply("sqrt", variance + EpsilonOf(n));
  const Value bias = ForChannels(n[2], x);
  // Folded, the mean is taken out after the product.
  const Value folded = n.IsOnlyUse(0) ? FoldFactor(x, factor) : Value();
  results[0] = Cast(folded ? Affine(folded, {}, bias - mean * factor) : (x - mean) * factor + bias,
                    n[0].dtype());
  return results;
}

Values TranslateLayerNormalization(N n) {
  const Value x = Stashed(n);
  const int axis = x.Axis(n.Int("axis", -1));
  const Value y = Affine(Normalized(x, axis, EpsilonOf(n)), Cast(n[1], x.dtype()),
                         n[2] ? Cast(n[2], x.dtype()) : Value());
  if (n.outputs() == 1) return {Cast(y, n[0].dtype())};
  const Value mean = Reduce("reduce_mean", x, Iota(axis, x.rank()));
  const Value variance = Reduce("reduce_mean", (x - mean) * (x - mean), Iota(axis, x.rank()));
  const DataType stash = n.Type("stash_type", DataType::kFloat32);
  return {Cast(y, n[0].dtype()), Cast(mean, stash),
          Cast(Apply("rsqrt", variance + EpsilonOf(n)), stash)};
}

Value TranslateRMSNormalization(N n) {
  const Value x = Stashed(n);
  const Value power = Reduce("reduce_mean", x * x, Iota(x.Axis(n.Int("axis", -1)), x.rank()));
  return Cast(x * Apply("rsqrt", power + EpsilonOf(n)) * Cast(n[1], x.dtype()), n[1].dtype());
}

Value TranslateInstanceNormalization(N n) {
  const Value x = Widened(n[0]);
  return Cast(Normalized(x, 2, EpsilonOf(n)) * ForChannels(n[1], x) + ForChannels(n[2], x),
              n[0].dtype());
}

// Before opset 21, the factor and the bias are for each group.
Value TranslateGroupNormalization(N n) {
  const Value x = Stashed(n);
  Value y = Normalized(Reshape(x, Constant(Integers{0, n.Int("num_groups"), -1}), false), 2,
                       EpsilonOf(n));
  if (n.opset() >= 21) y = Reshape(y, Shape(x));
  return Cast(Reshape(y * ForChannels(n[1], y) + ForChannels(n[2], y), Shape(x)), n[0].dtype());
}

Value TranslateLpNormalization(N n) {
  const Value x = Widened(n[0]);
  const int64_t p = n.Int("p", 2);
  LODFLOW_CHECK(p == 1 || p == 2, "p is {}, but must be 1 or 2", p);
  const Value sum = Reduce("reduce_sum", p == 1 ? Abs(x) : x * x, {n.Int("axis", -1)});
  const Value norm = p == 1 ? sum : Apply("sqrt", sum);
  return Cast(x / Where(Equal(norm, Like(x, 0)), Like(x, 1), norm), n[0].dtype());
}

}  // namespace

Translations NormalizationTranslations() {
  return {
      {"BatchNormalization", 5, "epsilon momentum spatial training_mode",
       TranslateBatchNormalization},
      {"GroupNormalization", 3, "epsilon num_groups stash_type", TranslateGroupNormalization},
      {"InstanceNormalization", 3, "epsilon", TranslateInstanceNormalization},
      {"LayerNormalization", 3, "axis epsilon stash_type", TranslateLayerNormalization},
      {"LpNormalization", 1, "axis p", TranslateLpNormalization},
      {"RMSNormalization", 2, "axis epsilon stash_type", TranslateRMSNormalization},
  };
}

}  // namespace lodflow::onnx::importing
