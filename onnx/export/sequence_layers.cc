// Pools, convolutions and attention along sequences.
#include <algorithm>
#include <cmath>
#include <limits>

#include "onnx/export/families.h"
#include "onnx/export/ragged.h"

namespace lodflow::onnx::exporting {
namespace {

Wire MinusInfinity(Emitter& g, DataType dtype) {
  return g.Number(dtype, -std::numeric_limits<double>::infinity());
}

void SequencePool(Emitter& g, Call& op) {
  const Value& x = op.Ragged();
  const Wire& lengths = x.sequences.lengths;
  const std::string kind = op.Text("pooltype");
  const Wire of_empty = op.Number("pad_value", x.dtype);
  if (kind == "FIRST" || kind == "LAST") {
    Wire rows = Starts(g, lengths);
    if (kind == "LAST") rows = g("Add", {rows, g("Sub", {lengths, g.Index(1)})});
    return op.Set(GatherOr(g, x, rows, g("Greater", {lengths, g.Index(0)}), of_empty));
  }
  const bool max = kind == "MAX";
  const Wire padded = Pad(g, x, lengths, Steps(g, lengths), max ? MinusInfinity(g, x.dtype) : "");
  Wire pooled = g.Reduce(max ? "ReduceMax" : "ReduceSum", padded, 1);
  const Wire counts = g.Unsqueeze(lengths, AxesBetween(1, x.rank()));
  if (kind == "AVERAGE") pooled = g("Div", {pooled, g.Cast(counts, x.dtype)});
  if (kind == "SQRT") pooled = g("Div", {pooled, g("Sqrt", {g.Cast(counts, x.dtype)})});
  op.Set(g("Where", {g("Greater", {counts, g.Index(0)}), pooled, of_empty}));
}

void SequenceSoftmax(Emitter& g, Call& op) {
  const Value& x = op.Ragged();
  const Wire& lengths = x.sequences.lengths;
  const Wire padded = Pad(g, x, lengths, Steps(g, lengths), MinusInfinity(g, x.dtype));
  op.Set(Unpad(g, g("Softmax", {padded}, {{"axis", 1}}), lengths));
}

// [T, K, D]: the rows of PaddingData at the cells of each window that lie outside the sequence.
Wire TrainedPadding(Emitter& g, Call& op, const Integers& offsets) {
  const Wire& lengths = op.In().sequences.lengths;
  const Wire at = g("Add", {g.Unsqueeze(PositionOfRow(g, lengths), {1}), g.List(offsets)});
  const Wire length = g.Unsqueeze(g.Gather(lengths, SequenceOfRow(g, lengths)), {1});
  const Wire early = g("Less", {at, g.Index(0)});
  const Wire beyond = g("Where", {early, at, g("Sub", {at, length})});
  const Wire rows = g("Add", {beyond, g.Index(std::max<int64_t>(0, -offsets[0]))});
  return GatherOr(g, op.In("PaddingData"), rows,
                  g("Or", {early, g("GreaterOrEqual", {at, length})}));
}

void SequenceConv(Emitter& g, Call& op) {
  op.Ignore({"PaddingData"});
  const int64_t start = op.Int("contextStart");
  const Integers offsets = AxesBetween(start, start + op.Int("contextLength"));
  Wire windows = Neighbours(g, op.Ragged(), offsets);
  if (op.Flag("paddingTrainable")) windows = g("Add", {windows, TrainedPadding(g, op, offsets)});
  op.Set(g("MatMul", {g("Flatten", {windows}), op.In("Filter")}));
}

void SequenceConv1d(Emitter& g, Call& op) {
  const Value &x = op.Ragged(), &filter = op.In("Filter");
  const Wire& lengths = x.sequences.lengths;
  LODFLOW_CHECK(filter.dims[0] != kUnknown, "with filters of any size");
  const int64_t stride = op.Int("stride"), dilation = op.Int("dilation");
  const Integers paddings = op.Ints("paddings");
  const int64_t reach = (filter.dims[0] - 1) * dilation, growth = paddings[0] + paddings[1] - reach;
  const Wire steps = g("Max", {Steps(g, lengths), g.List({1 - growth})});
  const Wire signals = g.Transpose(Pad(g, x, lengths, steps), {0, 2, 1});
  const Wire convolved = g.Add("Conv", {signals, g.Transpose(filter, {2, 1, 0})},
                               {{"strides", Integers{stride}},
                                {"dilations", Integers{dilation}},
                                {"pads", paddings},
                                {"group", op.Int("groups")}})[0];
  const Wire rows = g.Transpose(convolved, {0, 2, 1});
  if (stride == 1 && growth == 0) return op.Set(Unpad(g, rows, lengths));
  const Wire starts = g("Max", {g("Add", {lengths, g.Index(growth)}), g.Index(0)});
  const Wire stops = g("Div", {g("Add", {starts, g.Index(stride - 1)}), g.Index(stride)});
  const Wire kept = g("Mul", {stops, g("Min", {lengths, g.Index(1)})});
  op.Set("Out", Unpad(g, rows, kept), {kept});
}

void RowConv(Emitter& g, Call& op) {
  const Value& filter = op.In("Filter");
  LODFLOW_CHECK(filter.dims[0] != kUnknown, "with filters of any size");
  const Wire windows = Neighbours(g, op.Ragged(), AxesBetween(0, filter.dims[0]));
  op.Set(g.Reduce("ReduceSum", g("Mul", {windows, filter}), 1));
}

// [N, 1, L, M]: how many rows a key comes after the one that a query lines up with.
Wire Distances(Emitter& g, WireView queries, WireView keys) {
  const Wire lead = g.Unsqueeze(g("Sub", {keys, queries}), {1});
  const Wire own = g.Unsqueeze(g("Add", {lead, g.Range(Steps(g, queries))}), {1, 3});
  return g("Sub", {g.Range(Steps(g, keys)), own});
}

// Whether a query sees a key. It broadcasts to [N, 1, L, M].
Wire VisibleKeys(Emitter& g, WireView queries, WireView keys, bool causal, int64_t window) {
  Wire visible = g.Unsqueeze(Mask(g, keys, Steps(g, keys)), {1, 2});
  if (!causal && window == 0) return visible;
  const Wire distances = Distances(g, queries, keys);
  if (causal) visible = g("And", {visible, g("Less", {distances, g.Index(1)})});
  if (window > 0)
    visible = g("And", {visible, g("Less", {g("Abs", {distances}), g.Index(window)})});
  return visible;
}

// [N, heads, L, M]
Wire PositionBias(Emitter& g, const Value& table, WireView distances) {
  LODFLOW_CHECK(table.dims[1] != kUnknown, "with a position bias of any width");
  const int64_t farthest = table.dims[1] / 2;
  const Wire shifted = g("Add", {distances, g.Index(farthest)});
  const Wire columns = g("Min", {g("Max", {shifted, g.Index(0)}), g.Index(2 * farthest)});
  const Wire rows = g("Gather", {g.Transpose(table, {1, 0}), g.Squeeze(columns, {1})});
  return g.Transpose(rows, {0, 3, 1, 2});
}

void Attention(Emitter& g, Call& op) {
  const Value &q = op.Ragged("Q"), &k = op.Ragged("K"), &v = op.In("V");
  const Wire &queries = q.sequences.lengths, &keys = k.sequences.lengths;
  const int64_t heads = op.Int("num_heads");
  LODFLOW_CHECK(q.dims[1] != kUnknown && v.dims[1] != kUnknown, "with rows of any width");
  const bool drops = op.Real("dropout_prob") > 0;
  LODFLOW_CHECK(op.Flag("is_test") || !drops, "in training");
  const int64_t depth = q.dims[1] / heads;
  const auto by_head = [&](WireView x, int64_t width, WireView lengths, const Integers& order) {
    const Wire rows = g.Reshape(x, {-1, heads, width});
    return g.Transpose(Pad(g, rows, lengths, Steps(g, lengths)), order);
  };
  const double scale = op.Real("scale") != 0 ? op.Real("scale") : 1 / std::sqrt(depth);
  const Wire scaled = g("Mul", {q, g.Number(q.dtype, scale)});
  Wire scores = g("MatMul", {by_head(scaled, depth, queries, {0, 2, 1, 3}),
                             by_head(k, depth, keys, {0, 2, 3, 1})});
  if (op.Has("PositionBias"))
    scores =
        g("Add", {scores, PositionBias(g, op.In("PositionBias"), Distances(g, queries, keys))});
  const Wire visible = VisibleKeys(g, queries, keys, op.Flag("causal"), op.Int("window"));
  const Wire shares = g("Softmax", {g("Where", {visible, scores, MinusInfinity(g, q.dtype)})});
  // The softmax of a query that sees no key is NaN.
  const Wire weights = g("Where", {visible, shares, g.Number(q.dtype, 0)});
  const Wire mixed = g("MatMul", {weights, by_head(v, v.dims[1] / heads, keys, {0, 2, 1, 3})});
  op.Set(g("Flatten", {Unpad(g, g.Transpose(mixed, {0, 2, 1, 3}), queries)}));
}

constexpr Translation kSequenceLayers[] = {
    {"row_conv", RowConv},           {"sequence_attention", Attention},
    {"sequence_conv", SequenceConv}, {"sequence_conv1d", SequenceConv1d},
    {"sequence_pool", SequencePool}, {"sequence_softmax", SequenceSoftmax},
};

}  // namespace

Translations SequenceLayers() { return kSequenceLayers; }

}  // namespace lodflow::onnx::exporting
