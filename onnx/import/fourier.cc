// Fourier transforms and their windows. The frames of speech models are short, so a transform is
// one matrix product. The last axis of a signal has its real part, and perhaps its imaginary one.
#include <numbers>

#include "onnx/import/translation.h"

namespace lodflow::onnx::importing {
namespace {

// The matrix grows as the square of this.
constexpr int64_t kLongestTransform = 4096;

Value AsCount(const Value& x) { return Cast(AsScalar(x), DataType::kInt64); }
Value Real(const Value& x) { return Cast(x, DataType::kFloat64); }
Value Angles(const Value& count, const Value& period) {
  return Real(Arange(count)) * (2 * std::numbers::pi) / Real(period);
}

Value WithinLimit(const Value& length) {
  const std::string what = Format("a transform of more than {} points", kLongestTransform);
  const Value fits = length < kLongestTransform + 1;
  if (fits.IsAll(0)) throw Unsupported{what};
  return Checked(length, fits, "lodflow does not have " + what);
}

struct Transform {
  // y[k] = Σ weights[j] x[j] exp(±2πi jk / length), along the axis before the last.
  Value Of(const Value& signal) const {
    const Value x = Widened(signal);
    const int axis = x.rank() - 2;
    const int64_t parts = x.size(-1), kept = real_result ? 1 : 2;
    if (parts == kUnknown) throw Unsupported{"a signal that may be real or complex"};
    LODFLOW_CHECK(parts == 1 || parts == 2, "the last axis of its signal has the size {}", parts);
    const Value angles = Unsqueeze(Angles(length, length), Integers{1, 2});
    const Value cos = Apply("cos", angles), sin = Apply("sin", inverse ? angles : -angles);
    const Value roots = Concat({Concat({cos, sin}, 2), Concat({-sin, cos}, 2)}, 1);
    const Value table = Cast(Slice(Slice(roots, 1, 0, parts), 2, 0, kept), x.dtype());
    const Value powers =
        Mod(Unsqueeze(Arange(SizeOf(x, axis)), Integers{1}) * Arange(bins), length);
    Value matrix = MoveAxis(Take(table, powers), 2, 1);
    if (weights) matrix = matrix * Unsqueeze(Cast(weights, x.dtype()), Integers{1, 2, 3});
    const Value y = MatMul(Flatten(x, axis, 2), Flatten(Flatten(matrix, 2, 2), 0, 2));
    const Value shape =
        Concat({Slice(Shape(x), 0, 0, axis), AsVector(bins), Constant(Integers{kept})});
    return Cast(Reshape(y, shape), signal.dtype());
  }

  Value length;
  Value bins;
  Value weights;  // Null for ones.
  bool inverse = false;
  bool real_result = false;
};

Value TranslateDft(N n) {
  const Value given = n.InputOr(2, "axis");
  if (given && !given.is_constant()) throw Unsupported{"an axis that is no constant"};
  const int axis = n[0].Axis(given ? AsScalar(given).integers()[0] : (n.opset() >= 20 ? -2 : 1));
  LODFLOW_CHECK(axis < n[0].rank() - 1, "it cannot transform the last axis");
  const bool inverse = n.Flag("inverse"), one_sided = n.Flag("onesided");
  const bool from_half = inverse && one_sided;
  const Value size = AsScalar(SizeOf(n[0], axis));
  const Value length = WithinLimit(n[1] ? AsCount(n[1]) : (from_half ? (size - 1) * 2 : size));
  const Value half = length / 2 + 1, used = Min(size, from_half ? half : length);
  Value weights;
  if (inverse) {
    // In half of a spectrum, a bin that is not its own mirror image stands for two.
    const Value bin = Arange(used), mirrored = Like(bin, 0) < Mod(bin * 2, length);
    weights = (Real(mirrored) * (from_half ? 1 : 0) + 1) / Real(length);
  }
  const Value x = Slice(MoveAxis(n[0], axis, -2), {-2}, Constant(Integers{0}), AsVector(used));
  const Transform transform = {length, one_sided && !inverse ? half : length, weights, inverse,
                               from_half};
  return MoveAxis(transform.Of(x), -2, axis);
}

Value TranslateStft(N n) {
  // PyTorch leaves out the last axis of a real signal.
  const Value x = n[0].rank() == 2 ? Unsqueeze(n[0], Integers{2}) : n[0];
  LODFLOW_CHECK(x.rank() == 3, "its signal has the shape {}, but needs three axes", x.dims());
  const Value size = AsScalar(SizeOf(x, 1)), step = AsCount(n[1]);
  Value length = WithinLimit(n[3] ? AsCount(n[3]) : (n[2] ? AsScalar(SizeOf(n[2], 0)) : size));
  length = Checked(length, length < size + 1, "the signal is shorter than a frame");
  const Value starts = Arange((size - length) / step + 1) * step;
  const Value frames = Take(x, Unsqueeze(starts, Integers{1}) + Arange(length), 1);
  return Transform{length, n.Flag("onesided", true) ? length / 2 + 1 : length, n[2]}.Of(frames);
}

// a - b cos(t) + c cos(2t)
Value CosineWindow(N n, double a, double b, double c = 0) {
  const Value size = AsCount(n[0]), t = Angles(size, n.Flag("periodic", true) ? size : size - 1);
  return Cast(Apply("cos", t * 2) * c - Apply("cos", t) * b + a,
              n.Type("output_datatype", DataType::kFloat32));
}

Value TranslateHammingWindow(N n) {
  const float alpha = n.opset() >= 29 ? 0.54F : 25.0F / 46;
  return CosineWindow(n, n.Float("alpha", alpha), n.Float("beta", 1 - alpha));
}

}  // namespace

Translations FourierTranslations() {
  return {
      {"BlackmanWindow", 1, "output_datatype periodic",
       [](N n) { return CosineWindow(n, 0.42, 0.5, 0.08); }},
      {"DFT", 3, "axis inverse onesided", TranslateDft},
      {"HammingWindow", 1, "alpha beta output_datatype periodic", TranslateHammingWindow},
      {"HannWindow", 1, "output_datatype periodic", [](N n) { return CosineWindow(n, 0.5, 0.5); }},
      {"STFT", 4, "onesided", TranslateStft},
  };
}

}  // namespace lodflow::onnx::importing
