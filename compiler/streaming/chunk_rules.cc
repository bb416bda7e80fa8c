// How each operator that works along sequences takes them a chunk at a time.
#include <algorithm>

#include "compiler/streaming/chunk_rewriter.h"

namespace lodflow {
namespace {

using Writer = ChunkRewriter;

const std::string& Only(const OpDesc& op, std::string_view slot) { return op.Input(slot)[0]; }

void ExpectForwards(const Writer& w, bool backwards) {
  if (backwards) w.Refuse("needs the future: it runs from the end of each sequence");
}

// Recurrent layers.

// A state of one row, which starts from the layer's own first state, if it has one.
struct Carried {
  Carried(Writer& w, const OpDesc& op, const std::string& slot, DataType type, int64_t width)
      : kept(w.NewState(Format("the state {}", slot[0] == 'H' ? "h" : "c"),
                        Tensor(type, {1, width}))) {
    Names initial;
    for (const std::string& name : op.Input(slot))
      initial.push_back(w.Reshape(w.PerSequence(name), {kUnknown, width}));
    first = w.Emit("@first_state", {{"Kept", {kept}}, {"Initial", initial}});
  }

  void KeepLastOf(Writer& w, const std::string& steps) const {
    w.KeepRow(kept, w.Emit("sequence_pool", {{"X", {steps}}}, {{"pooltype", "LAST"}}), steps);
  }

  std::string kept;
  std::string first;
};

void StreamLstm(Writer& w, const OpDesc& op) {
  ExpectForwards(w, AttrOf<bool>(op, "is_reverse"));
  const Streamed x = w.Rows(Only(op, "Input"));
  const LoDTensor weight = w.ShapeOf(Only(op, "Weight"));
  const Carried h(w, op, "H0", weight.dtype(), weight.dims()[0]);
  const Carried c(w, op, "C0", weight.dtype(), weight.dims()[1] / 4);
  const std::string result = op.Input("ProjWeight").empty() ? "Hidden" : "Projection";
  const OpDesc layer = w.AddAs(
      w.Reading({{"Input", {x.name}}, {"H0", {h.first}}, {"C0", {c.first}}}), x, {result, "Cell"});
  h.KeepLastOf(w, layer.Output(result)[0]);
  c.KeepLastOf(w, layer.Output("Cell")[0]);
}

void StreamGru(Writer& w, const OpDesc& op) {
  ExpectForwards(w, AttrOf<bool>(op, "is_reverse"));
  const Streamed x = w.Rows(Only(op, "Input"));
  const LoDTensor weight = w.ShapeOf(Only(op, "Weight"));
  const Carried h(w, op, "H0", weight.dtype(), weight.dims()[0]);
  const OpDesc layer = w.AddAs(w.Reading({{"Input", {x.name}}, {"H0", {h.first}}}), x, {"Hidden"});
  h.KeepLastOf(w, layer.Output("Hidden")[0]);
}

void StreamSequenceRnn(Writer& w, const OpDesc& op) {
  ExpectForwards(w, AttrOf<bool>(op, "is_reverse") || op.Input("Weight").size() > 1);
  if (AttrOf<bool>(op, "time_major")) w.Refuse("takes time steps, and not sequences");
  const Streamed x = w.Rows(Only(op, "Input"));
  const LoDTensor weight = w.ShapeOf(Only(op, "Weight"));
  const int64_t width = weight.dims()[1];
  const Names parts = AttrOf<std::string>(op, "mode") == "LSTM" ? Names{"H", "C"} : Names{"H"};
  std::vector<Carried> states;
  std::vector<Slot> inputs = {{"Input", {x.name}}};
  Names lasts;
  for (const std::string& part : parts) {
    const Carried& state = states.emplace_back(w, op, part + "0", weight.dtype(), width);
    inputs.push_back({part + "0", {w.Reshape(state.first, {1, kUnknown, width})}});
    lasts.push_back("Last" + part);
  }
  const OpDesc layer = w.AddAs(w.Reading(inputs), x, lasts);
  for (size_t k = 0; k < states.size(); ++k) {
    const std::string& last = layer.Output(lasts[k])[0];
    w.KeepRow(states[k].kept, w.Reshape(last, {kUnknown, width}), x.name);
    for (const std::string& name : op.Output(lasts[k])) w.Bind(name, w.Running(last));
  }
}

// Windows.

struct Sliding {
  int64_t before;
  int64_t after;
  int64_t span = before + 1 + after;
  int64_t stride = 1;
};

// The padded rows under each window that this call completes. The timeline is that of the results.
Streamed Slide(Writer& w, const Streamed& x, const Sliding& s, const Names& padding = {}) {
  const std::string seen = w.Counts(x)[0];
  const std::string kept = w.NewState(
      Format("the rows for windows of {}, {} apart, from row {}", s.span, s.stride, -s.before),
      w.ShapeOf(x.name));
  const Names outputs =
      w.EmitAll("@slide_window",
                {{"X", {x.name}},
                 {"Kept", {kept}},
                 {"Seen", {seen}},
                 {"Ended", {w.ended()}},
                 {"Padding", padding}},
                {{"before", s.before}, {"after", s.after}, {"span", s.span}, {"stride", s.stride}},
                {"Out", "Next"});
  w.Keep(kept, outputs[1]);
  const int64_t crop = s.span - 1 - s.before - s.after;
  const bool keeps_pace = s.after == 0 && crop == 0 && s.stride == 1;
  Streamed rows = {outputs[0], x.kind, keeps_pace ? x.timeline : w.Delayed(x.timeline, "")};
  if (crop != 0 || s.stride != 1)
    rows.timeline.resampling.insert(rows.timeline.resampling.end(), {crop, s.stride});
  return rows;
}

void BindWindows(Writer& w, const OpDesc& op, const Streamed& windows, const std::string& result) {
  Streamed value = windows;
  value.name = value.timeline.like = result;
  w.Bind(op.Output("Out")[0], value);
}

// The operator sees the padded rows as a sequence. Its results for the first and last of them,
// which would need more, are dropped.
void RunAndTrim(Writer& w, const OpDesc& op, const Sliding& s, const Names& padding = {}) {
  const Streamed windows = Slide(w, w.Rows(Only(op, "X")), s, padding);
  const std::string all = w.AddAs(w.Reading({{"X", {windows.name}}}), windows).Output("Out")[0];
  BindWindows(w, op, windows,
              w.Emit("@trim_rows", {{"X", {all}}}, {{"front", s.before}, {"back", s.after}}));
}

void RunAndTrimWithFill(Writer& w, const OpDesc& op, const Sliding& s, double fill) {
  const LoDTensor x = w.ShapeOf(w.Rows(Only(op, "X")).name);
  if (fill == 0) return RunAndTrim(w, op, s);
  const Dims dims = x.dims().With(0, s.before + s.after);
  RunAndTrim(w, op, s,
             {w.Emit("fill_constant", {},
                     {{"shape", SizesOf(dims)}, {"dtype", x.dtype()}, {"value", fill}})});
}

int64_t TapsOf(Writer& w, const OpDesc& op) {
  const int64_t taps = w.ShapeOf(w.Reading({{"X", {}}}).Input("Filter")[0]).dims()[0];
  if (taps < 1)
    w.Refuse(Format("has a filter, '{}', whose length is not declared", Only(op, "Filter")));
  return taps;
}

void StreamConv1d(Writer& w, const OpDesc& op) {
  const auto paddings = AttrOf<std::vector<int64_t>>(op, "paddings");
  const int64_t taps = TapsOf(w, op);
  const Streamed windows =
      Slide(w, w.Rows(Only(op, "X")),
            {paddings[0], paddings[1], (taps - 1) * AttrOf<int>(op, "dilation") + 1,
             AttrOf<int>(op, "stride")});
  OpDesc unpadded = w.Reading({{"X", {windows.name}}});
  unpadded.SetAttr("paddings", std::vector<int64_t>{0, 0});
  BindWindows(w, op, windows, w.AddAs(unpadded, windows).Output("Out")[0]);
}

void StreamSequenceConv(Writer& w, const OpDesc& op) {
  const int64_t start = AttrOf<int>(op, "contextStart"), taps = AttrOf<int>(op, "contextLength");
  const Sliding s = {std::max<int64_t>(0, -start), std::max<int64_t>(0, start + taps - 1)};
  const Names padding = AttrOf<bool>(op, "paddingTrainable") ? op.Input("PaddingData") : Names();
  const Dims dims = w.ShapeOf(w.Reading({{"X", {}}}).Input("Filter")[0]).dims();
  if (s.span != taps || dims.Product() == kUnknown) return RunAndTrim(w, op, s, padding);
  const Streamed windows = Slide(w, w.Rows(Only(op, "X")), s, padding);
  const std::string filter = w.Reshape(Only(op, "Filter"), {taps, dims[0] / taps, dims[1]});
  BindWindows(w, op, windows,
              w.Emit("sequence_conv1d", {{"X", {windows.name}}, {"Filter", {filter}}}));
}

void StreamRowConv(Writer& w, const OpDesc& op) { RunAndTrim(w, op, {0, TapsOf(w, op) - 1}); }

void StreamShift(Writer& w, const OpDesc& op) {
  const int64_t shift = AttrOf<int>(op, "shift");
  RunAndTrimWithFill(w, op, {std::max<int64_t>(shift, 0), std::max<int64_t>(-shift, 0)},
                     AttrOf<double>(op, "fill_value"));
}

void StreamEnumerate(Writer& w, const OpDesc& op) {
  RunAndTrimWithFill(w, op, {0, AttrOf<int>(op, "win_size") - 1}, AttrOf<int>(op, "pad_value"));
}

// Attention.

void StreamAttention(Writer& w, const OpDesc& op) {
  if (!AttrOf<bool>(op, "causal")) w.Refuse("needs the future: it is not causal");
  if (w.Rows(Only(op, "Q")).timeline.resampling != w.Rows(Only(op, "K")).timeline.resampling)
    w.Refuse("needs the future: it lines up the ends of queries and keys of different lengths");
  int window = AttrOf<int>(op, "window");
  if (w.window() > 0 && (window == 0 || window > w.window())) window = w.window();
  const std::vector<Streamed> qkv = w.Aligned({Only(op, "Q"), Only(op, "K"), Only(op, "V")});
  const auto with_earlier = [&](std::string_view what, const std::string& rows) {
    const std::string kept =
        w.NewState(window > 0 ? Format("the last {} {}", window - 1, what) : Format("all {}", what),
                   w.ShapeOf(rows));
    const std::string all = w.Emit("sequence_concat", {{"X", {kept, rows}}});
    w.Keep(kept, window > 0 ? w.Emit("@trim_rows", {{"X", {all}}}, {{"most", window - 1}}) : all);
    return Names{all};
  };
  OpDesc attention = w.Reading({{"Q", {qkv[0].name}},
                                {"K", with_earlier("keys", qkv[1].name)},
                                {"V", with_earlier("values", qkv[2].name)}});
  attention.SetAttr("window", window);
  w.AddAs(attention, qkv[0]);
}

// Positions and pools.

std::string CastTo(Writer& w, const std::string& name, DataType type) {
  if (w.ShapeOf(name).dtype() == type) return name;
  return w.Emit("cast", {{"X", {name}}}, {{"out_dtype", type}});
}

void StreamPositions(Writer& w, const OpDesc& op) {
  if (!op.Input("Skip").empty()) w.Refuse("cannot skip rows in a stream");
  Streamed x = w.Rows(Only(op, "X"));
  const std::string own = w.Emit("sequence_positions", {{"X", {x.name}}});
  const std::string start = w.Emit("sequence_expand_as", {{"X", {w.Counts(x)[0]}}, {"Y", {own}}});
  x.name = w.Emit("elementwise_add", {{"X", {own}}, {"Y", {start}}});
  w.Bind(op.Output("Out")[0], x);
}

// The counts, as a plain tensor that can divide a row for each stream.
std::string PlainCounts(Writer& w, const Streamed& x) {
  return w.Emit("@first_state", {{"Kept", {w.Counts(x)[1]}}});
}

void StreamLengths(Writer& w, const OpDesc& op) {
  const std::string counts = PlainCounts(w, w.Rows(Only(op, "X")));
  w.Bind(op.Output("Out")[0], w.Running(w.Reshape(counts, {kUnknown})));
}

// The kept row is pooled with the new ones. A sum may get millions of terms, and is kept in double.
void StreamPool(Writer& w, const OpDesc& op) {
  const Streamed x = w.Rows(Only(op, "X"));
  if (std::ranges::any_of(op.Output("MaxIndex"), [&](const auto& name) { return w.IsUsed(name); }))
    w.Refuse("gives its MaxIndex, which a stream does not keep");
  const auto kind = AttrOf<std::string>(op, "pooltype");
  const bool sums = kind == "SUM" || kind == "AVERAGE" || kind == "SQRT";
  const DataType type = w.ShapeOf(x.name).dtype();
  const std::string rows = CastTo(w, x.name, sums ? DataType::kFloat64 : type);
  const std::string kept = w.NewState(Format("the pool {}", sums ? "SUM" : kind), w.ShapeOf(rows));
  std::string pooled =
      w.Emit("sequence_pool", {{"X", {w.Emit("sequence_concat", {{"X", {kept, rows}}})}}},
             {{"pooltype", sums ? "SUM" : kind}, {"pad_value", AttrOf<double>(op, "pad_value")}});
  w.KeepRow(kept, pooled, x.name);
  if (sums && kind != "SUM") {
    std::string divisor = w.Reshape(CastTo(w, PlainCounts(w, x), DataType::kFloat64), {kUnknown});
    divisor = w.Emit("clip", {{"X", {divisor}}}, {{"min", 1.0}, {"max", 0x1p62}});
    if (kind == "SQRT") divisor = w.Emit("sqrt", {{"X", {divisor}}});
    pooled = w.Emit("elementwise_div", {{"X", {pooled}}, {"Y", {divisor}}}, {{"axis", 0}});
  }
  w.Bind(op.Output("Out")[0], w.Running(CastTo(w, pooled, type)));
}

// Others.

void StreamExpand(Writer& w, const OpDesc& op) {
  const std::string items = w.PerSequence(Only(op, "X"));
  const Streamed like = w.Rows(Only(op, "Y"));
  w.AddAs(w.Reading({{"X", {items}}, {"Y", {like.name}}}), like);
}

void StreamErase(Writer& w, const OpDesc& op) {
  const Streamed x = w.Rows(Only(op, "X"));
  Streamed left = {"", x.kind, w.Delayed(x.timeline, "")};
  left.timeline.resampling.push_back(-*left.timeline.sources.begin() - 1);
  BindWindows(w, op, left, w.AddAs(w.Reading({{"X", {x.name}}}), left).Output("Out")[0]);
}

// A scan makes a rank table of its own, and ranks its first states itself.
void SkipRankTable(Writer& w, const OpDesc& op) {
  w.Bind(op.Output("Out")[0], w.Rows(Only(op, "X")));
}
void SkipRanking(Writer& w, const OpDesc& op) {
  w.Bind(op.Output("Out")[0], w.Find(Only(op, "X")));
}

constexpr std::pair<std::string_view, ChunkRule> kChunkRules[] = {
    {"@scan", StreamScan},
    {"gru", StreamGru},
    {"lod_rank_table", SkipRankTable},
    {"lstm", StreamLstm},
    {"lstmp", StreamLstm},
    {"reorder_lod_tensor_by_rank", SkipRanking},
    {"row_conv", StreamRowConv},
    {"sequence_attention", StreamAttention},
    {"sequence_conv", StreamSequenceConv},
    {"sequence_conv1d", StreamConv1d},
    {"sequence_enumerate", StreamEnumerate},
    {"sequence_erase", StreamErase},
    {"sequence_expand", StreamExpand},
    {"sequence_expand_as", StreamExpand},
    {"sequence_lengths", StreamLengths},
    {"sequence_pool", StreamPool},
    {"sequence_positions", StreamPositions},
    {"sequence_rnn", StreamSequenceRnn},
    {"sequence_shift", StreamShift},
};

}  // namespace

ChunkRule FindChunkRule(std::string_view type) {
  for (const auto& [name, rule] : kChunkRules) {
    if (name == type) return rule;
  }
  return nullptr;
}

}  // namespace lodflow
