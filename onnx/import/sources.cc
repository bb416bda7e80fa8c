// Operators that make a tensor: constants, ranges and random numbers.
#include "onnx/import/translation.h"

namespace lodflow::onnx::importing {
namespace {

Value TensorAttribute(N n) {
  const auto tensor = n.Get<Tensor>("value");
  if (!tensor.has_memory()) throw Unsupported();  // The reader has noted its type.
  return Value({n.outputs() > 0 ? n.node().outputs[0] : "", LoDTensor(tensor)});
}

Value TranslateConstant(N n) {
  LODFLOW_CHECK(n.node().attributes.size() == 1, "it must have one attribute");
  if (n.Has("value")) return TensorAttribute(n);
  const std::string& name = n.node().attributes.begin()->first;
  return name.ends_with('s') ? n.InputOr(0, name) : AsScalar(n.InputOr(0, name));
}

Value TranslateConstantOfShape(N n) {
  const Value value =
      n.Has("value") ? AsScalar(TensorAttribute(n)) : Constant(DataType::kFloat32, 0);
  return value.IsAll(0) ? Full(n[0], value.dtype(), 0) : Broadcast(value, n[0]);
}

Value TranslateRange(N n) {
  return Cast(
      Emit("range", {{"Start", Widened(n[0])}, {"End", Widened(n[1])}, {"Step", Widened(n[2])}}),
      n[0].dtype());
}

Value TranslateEyeLike(N n) {
  const Value rows =
      Unsqueeze(Arange(SizeOf(n[0], 0)), Integers{1}) + Constant(Integers{n.Int("k", 0)});
  return Cast(Equal(rows, Arange(SizeOf(n[0], 1))), n.Type("dtype", n[0].dtype()));
}

// No translation takes the attribute `seed`, whose numbers would be those of one other runtime.
Value Drawn(const char* type, const Value& shape, DataType dtype, OpDesc::Attributes attrs) {
  LODFLOW_CHECK(shape.numel() <= Dims::kMaxRank, "its shape has {} axes", shape.numel());
  attrs.emplace_back("shape", Integers(shape.numel(), 1));
  attrs.emplace_back("dtype", dtype);
  return Emit(type, {{"ShapeTensor", shape}}, std::move(attrs))
      .WithRank(static_cast<int>(shape.numel()));
}

Value RandomValues(N n, const char* type, OpDesc::Attributes attrs) {
  return Drawn(type, n[0] ? Shape(n[0]) : Constant(n.Ints("shape")),
               n.Type("dtype", n[0] ? n[0].dtype() : DataType::kFloat32), std::move(attrs));
}
Value TranslateUniform(N n) {
  return RandomValues(n, "uniform_random",
                      {{"min", n.Float("low", 0)}, {"max", n.Float("high", 1)}});
}
Value TranslateNormal(N n) {
  return RandomValues(n, "gaussian_random",
                      {{"mean", n.Float("mean", 0)}, {"std", n.Float("scale", 1)}});
}

// The largest of the log-probabilities plus Gumbel noise is a sample.
Value TranslateMultinomial(N n) {
  const Value shape =
      Concat({SizeOf(n[0], 0), Constant(Integers{n.Int("sample_size", 1)}), SizeOf(n[0], 1)});
  const Value uniform =
      Drawn("uniform_random", shape, DataType::kFloat64, {{"min", 0.0}, {"max", 1.0}});
  const Value scores =
      Unsqueeze(Cast(n[0], DataType::kFloat64), Integers{1}) - Apply("log", -Apply("log", uniform));
  return Cast(Emit("arg_max", {{"X", scores}}, {{"axis", 2}}), n.Type("dtype", DataType::kInt32));
}

}  // namespace

Translations SourceTranslations() {
  return {
      {"Constant", 0, "value value_float value_floats value_int value_ints", TranslateConstant},
      {"ConstantOfShape", 1, "value", TranslateConstantOfShape},
      {"EyeLike", 1, "dtype k", TranslateEyeLike},
      {"Multinomial", 1, "dtype sample_size", TranslateMultinomial},
      {"RandomNormal", 0, "dtype mean scale shape", TranslateNormal},
      {"RandomNormalLike", 1, "dtype mean scale", TranslateNormal},
      {"RandomUniform", 0, "dtype high low shape", TranslateUniform},
      {"RandomUniformLike", 1, "dtype high low", TranslateUniform},
      // It is computed more exactly than any stash_type asks for.
      {"Range", 3, "stash_type", TranslateRange},
  };
}

}  // namespace lodflow::onnx::importing
