// Products, embeddings and normalizations.
#include "onnx/export/families.h"

namespace lodflow::onnx::exporting {
namespace {

// Each operand is a matrix whose rows are its axes before the given one.
Wire FlatProduct(Emitter& g, const Value& x, int x_axis, const Value& y, int y_axis) {
  const Wire matrix = y.rank() == 2 ? y.name : g("Flatten", {y}, {{"axis", y_axis}});
  const auto sizes = [&](const Value& of, int first, int last) {
    return g("Shape", {of}, {{"start", first}, {"end", last}});
  };
  if (x_axis == x.rank() - 1 && y.rank() == 2) return g("MatMul", {x, matrix});
  const Wire product = g("MatMul", {g("Flatten", {x}, {{"axis", x_axis}}), matrix});
  const Wire shape = g.Concat({sizes(x, 0, x_axis), sizes(y, y_axis, y.rank())}, 0);
  return g("Reshape", {product, shape}, {{"allowzero", 1}});
}

void Mul(Emitter& g, Call& op) {
  op.Set(
      FlatProduct(g, op.In("X"), op.Int("x_num_col_dims"), op.In("Y"), op.Int("y_num_col_dims")));
}

void FullyConnected(Emitter& g, Call& op) {
  Wire y = FlatProduct(g, op.In("Input"), op.Int("in_num_col_dims"), op.In("W"), 1);
  if (op.Has("Bias")) y = g("Add", {y, op.In("Bias")});
  const std::string activation = op.Text("activation_type");
  op.Set(activation.empty() ? y : Activated(g, activation, y));
}

Wire MatrixProduct(Emitter& g, Call& op, bool transpose_x, bool transpose_y) {
  const auto operand = [&](const Value& x, bool transposed) {
    if (!transposed) return x.name;
    LODFLOW_CHECK(x.rank() > 1, "with a transposed vector");
    Integers order = AxesBetween(0, x.rank());
    std::swap(order[x.rank() - 2], order[x.rank() - 1]);
    return g.Transpose(x, order);
  };
  return g("MatMul", {operand(op.In("X"), transpose_x), operand(op.In("Y"), transpose_y)});
}

void Matmul(Emitter& g, Call& op) {
  Wire product = MatrixProduct(g, op, op.Flag("transpose_X"), op.Flag("transpose_Y"));
  if (op.Real("alpha") != 1) product = g("Mul", {product, op.Number("alpha", op.In().dtype)});
  op.SetAtLeast1D("Out", product);
}

void MatmulV2(Emitter& g, Call& op) {
  op.SetAtLeast1D("Out", MatrixProduct(g, op, op.Flag("trans_x"), op.Flag("trans_y")));
}

void BatchedMatmul(Emitter& g, Call& op) { op.Set(MatrixProduct(g, op, false, false)); }

// The ids without the last axis of size 1, for the operators that replace it and do not append one.
Wire BareIds(Emitter& g, Call& op, std::string_view slot) {
  op.Ignore({"scalar_inputs"});
  const Value& ids = op.In(slot);
  return op.Result().rank() == ids.rank() ? g.Squeeze(ids, -1) : ids.name;
}

void LookupTable(Emitter& g, Call& op) {
  op.Ignore({"is_sparse"});
  const Value& table = op.In("W");
  const Wire ids = BareIds(g, op, "Ids");
  const Wire rows = g.Gather(table, ids);
  if (op.Int("padding_idx") == -1) return op.Set(rows);
  const Wire is_padding = g("Equal", {ids, op.Number("padding_idx", op.In("Ids").dtype)});
  op.Set(g("Where", {g.Unsqueeze(is_padding, {-1}), g.Number(table.dtype, 0), rows}));
}

// Unlike OneHot, a comparison gives zeros for a negative id.
void OneHot(Emitter& g, Call& op) {
  op.Ignore({"dtype", "allow_out_of_range"});
  const Wire ids = g.Cast(g.Unsqueeze(BareIds(g, op, "X"), {-1}), DataType::kInt64);
  const Wire classes = g.Range(op.Number("depth", DataType::kInt64));
  op.Set(g.Cast(g("Equal", {ids, classes}), op.Result().dtype));
}

void Softmax(Emitter& g, Call& op) {
  op.Set(g(op.counterpart(), {op.In()}, {{"axis", op.Int("axis")}}));
}

void LayerNorm(Emitter& g, Call& op) {
  const Value& x = op.In();
  const int axis = x.dims.Axis(op.Int("begin_norm_axis"));
  const Dims row(std::span(x.dims.begin() + axis, x.dims.end()));
  const Wire scale = op.Has("Scale")
                         ? Reshaped(g, op.In("Scale"), row)
                         : g("Expand", {g.Number(x.dtype, 1), g("Shape", {x}, {{"start", axis}})});
  const Wire bias = op.Has("Bias") ? Reshaped(g, op.In("Bias"), row) : "";
  op.Set("Y", g("LayerNormalization", {x, scale, bias},
                {{"axis", axis}, {"epsilon", static_cast<float>(op.Real("epsilon"))}}));
}

void BatchNorm(Emitter& g, Call& op) {
  const bool is_test = op.Flag("is_test"), always_trains = op.Flag("trainable_statistics");
  LODFLOW_CHECK(op.Flag("use_global_stats") || (is_test && !always_trains),
                "with the statistics of the batch");
  op.Ignore({"momentum", "MomentumTensor"});
  const Channels channels(op.Text("data_layout"), op.In().rank());
  const Wire y = g("BatchNormalization",
                   {channels.ToFirst(g, op.In()), op.In("Scale"), op.In("Bias"), op.In("Mean"),
                    op.In("Variance")},
                   {{"epsilon", static_cast<float>(op.Real("epsilon"))}});
  op.Set("Y", channels.Back(g, y));
  op.Set("MeanOut", op.In("Mean"));
  op.Set("VarianceOut", op.In("Variance"));
}

void Prelu(Emitter& g, Call& op) {
  const Value& x = op.In();
  const std::string mode = op.Text("mode");
  const int channel_axis = op.Text("data_format") == "NHWC" ? x.rank() - 1 : 1;
  Dims dims;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool varies = mode == "channel" ? axis == channel_axis : mode == "element" && axis > 0;
    dims.push_back(varies ? x.dims[axis] : 1);
  }
  op.Set(g("PRelu", {x, Reshaped(g, op.In("Alpha"), dims)}));
}

constexpr Translation kDenseLayers[] = {
    {"batch_norm", BatchNorm},
    {"bmm", BatchedMatmul},
    {"fc", FullyConnected},
    {"layer_norm", LayerNorm},
    {"log_softmax", Softmax, "LogSoftmax"},
    {"lookup_table", LookupTable},
    {"lookup_table_v2", LookupTable},
    {"matmul", Matmul},
    {"matmul_v2", MatmulV2},
    {"mul", Mul},
    {"one_hot", OneHot},
    {"one_hot_v2", OneHot},
    {"prelu", Prelu},
    {"softmax", Softmax, "Softmax"},
};

}  // namespace

Translations DenseLayers() { return kDenseLayers; }

}  // namespace lodflow::onnx::exporting
