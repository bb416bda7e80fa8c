// Operators whose results depend on attributes and shapes alone.
#include "framework/runtime/evaluate.h"
#include "onnx/export/families.h"

namespace lodflow::onnx::exporting {
namespace {

// The result of an operator with no inputs. Running it leaves the reading of its values to itself.
Tensor Evaluated(const OpDesc& desc) {
  std::vector<Variable> arguments(1);
  RunAlone(desc, Instantiate(desc), arguments);
  return arguments[0].Get<Tensor>();
}

void AssignValue(Emitter& g, Call& op) {
  op.Ignore({"shape", "dtype", "values", "bool_values", "int32_values", "int64_values",
             "fp32_values", "fp64_values", "force_cpu"});
  op.Set(g.Constant(Evaluated(op.desc()), op.desc().Writes()[0]));
}

Wire Filled(Emitter& g, Call& op, WireView shape) {
  op.Ignore({"dtype", "force_cpu"});
  const DataType dtype = op.Result().dtype;
  const std::string text = op.Text("str_value");
  if (op.Has("ValueTensor")) return g("Expand", {op.Number("value", dtype), shape});
  const Tensor value = Evaluated({BuiltInType("fill_constant"),
                                  {},
                                  {{"Out", {"value"}}},
                                  {{"shape", Integers{1}},
                                   {"dtype", dtype},
                                   {"value", op.Real("value")},
                                   {"str_value", text}}});
  return g("Expand", {g.Constant(value, "constant"), shape});
}

void Fill(Emitter& g, Call& op) { op.Set(Filled(g, op, op.List("shape"))); }

void FillLikeBatch(Emitter& g, Call& op) {
  const Value& like = op.In("Input");
  const int from = like.dims.Axis(op.Int("input_dim_idx"));
  Names sizes;
  for (const int64_t size : op.Ints("shape")) sizes.push_back(g.List({size}));
  sizes.at(op.Result().dims.Axis(op.Int("output_dim_idx"))) =
      g.Size(from == 0 && like.has_sequences() ? like.sequences.lengths : like.name, from);
  op.Set(Filled(g, op, g.Concat(sizes, 0)));
}

void FillLike(Emitter& g, Call& op) {
  op.Ignore({"dtype"});
  op.Set(g("Expand", {op.Number("value", op.Result().dtype), g("Shape", {op.In()})}));
}

void ZerosLike(Emitter& g, Call& op) {
  op.Set(g("Expand", {g.Number(op.In().dtype, 0), g("Shape", {op.In()})}));
}

void Measure(Emitter& g, Call& op) {
  op.SetAtLeast1D("Out", g.Cast(g(op.counterpart(), {op.In("Input")}), op.Result().dtype));
}

void Arange(Emitter& g, Call& op) {
  const auto scalar = [&](std::string_view slot) {
    return g.Cast(g("Squeeze", {op.In(slot)}), op.Result().dtype);
  };
  op.Set(g("Range", {scalar("Start"), scalar("End"), scalar("Step")}));
}

constexpr Translation kConstants[] = {
    {"assign_value", AssignValue},
    {"fill_any_like", FillLike},
    {"fill_constant", Fill},
    {"fill_constant_batch_size_like", FillLikeBatch},
    {"fill_zeros_like", ZerosLike},
    {"fill_zeros_like2", ZerosLike},
    {"range", Arange},
    {"shape", Measure, "Shape"},
    {"size", Measure, "Size"},
};

}  // namespace

Translations Constants() { return kConstants; }

}  // namespace lodflow::onnx::exporting
