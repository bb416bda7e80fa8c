// Operators that rearrange the elements of tensors.
#include <algorithm>
#include <limits>

#include "onnx/export/families.h"
#include "onnx/export/ragged.h"

namespace lodflow::onnx::exporting {
namespace {

// A result keeps its LoD only if it has as many rows, and the graph cannot leave that to the run.
void CheckRowsAreKnown(Call& op) {
  const auto is_known = [](const Value& x) { return x.dims.Product(1, x.rank()) != kUnknown; };
  LODFLOW_CHECK(!op.In().has_sequences() || (is_known(op.In()) && is_known(op.Result())),
                "of sequences, to a number of rows that only a run knows");
}

// Shape inference has already applied the attributes.
void View(Emitter& g, Call& op) {
  op.Ignore({"axes", "strict", "scalar_inputs"});
  op.Set(Reshaped(g, op.In(), op.Result().dims));
}

void Flatten(Emitter& g, Call& op) {
  if (op.Int("axis") != 1) CheckRowsAreKnown(op);
  op.Set(g("Flatten", {op.In()}, {{"axis", op.Int("axis")}}));
}

void FlattenRange(Emitter& g, Call& op) {
  const Value& x = op.In();
  const int first = x.dims.Axis(op.Int("start_axis")), end = x.dims.Axis(op.Int("stop_axis")) + 1;
  if (first == 0) CheckRowsAreKnown(op);
  const Wire shape = g("Shape", {x});
  const Wire sizes =
      g.Concat({g.Slice(shape, 0, 0, first), g("ReduceProd", {g.Slice(shape, 0, first, end)}),
                g.Slice(shape, 0, end, x.rank())},
               0);
  op.Set(g("Reshape", {x, sizes}, {{"allowzero", 1}}));
}

void ReshapeTo(Emitter& g, Call& op) {
  const bool zero_is_a_size = op.Flag("allow_zero");
  const Dims dims = op.Result().dims;
  const Wire shape = op.List("shape");
  const Tensor* constant = g.FindConstant(shape);
  const bool copies_rows = constant != nullptr && constant->numel() > 0 &&
                           constant->data<int64_t>()[0] == 0 && !zero_is_a_size;
  if (!copies_rows) CheckRowsAreKnown(op);
  // A -1 beside a copied axis would be ambiguous for a batch with no rows.
  const bool inferred =
      constant != nullptr && dims.Product() != 0 && std::ranges::count(dims, kUnknown) <= 1;
  op.Set(inferred ? Reshaped(g, op.In(), dims)
                  : g("Reshape", {op.In(), shape}, {{"allowzero", zero_is_a_size ? 1 : 0}}));
}

void Permute(Emitter& g, Call& op) {
  Integers order = op.Ints("axis");
  for (int64_t& axis : order) axis = op.In().dims.Axis(axis);
  op.Set(g.Transpose(op.In(), order));
}

void Concatenate(Emitter& g, Call& op) {
  const int axis = op.In().dims.Axis(op.Int("axis"));
  Names parts, lengths;
  for (const Value& part : op.All()) {
    parts.push_back(part.name);
    if (axis == 0 && part.has_sequences()) lengths.push_back(part.sequences.lengths);
  }
  LODFLOW_CHECK(lengths.empty() || lengths.size() == parts.size(), "of sequences and plain rows");
  op.Set("Out", g.Concat(parts, axis), {lengths.empty() ? "" : g.Concat(lengths, 0)});
}

void Stack(Emitter& g, Call& op) {
  const int axis = op.Result("Y").dims.Axis(op.Int("axis"));
  Names parts;
  for (const Value& part : op.All())
    parts.push_back(op.MeansScalar() ? part.name : g.Unsqueeze(part, {axis}));
  op.Set("Y", g.Concat(parts, axis));
}

void Split(Emitter& g, Call& op) {
  const Value& x = op.In();
  const int64_t axis = x.dims.Axis(op.Int("axis")), count = std::ssize(op.desc().Output("Out"));
  const Integers sections = op.Ints("sections");
  if (op.Int("num") > 0 || sections.empty()) {
    return op.SetAll("Out",
                     g.Add("Split", {x.name}, {{"axis", axis}, {"num_outputs", count}}, count));
  }
  int64_t given = 0;
  for (const int64_t size : sections) given += std::max<int64_t>(size, 0);
  const Wire rest = g("Sub", {g.Size(x, axis), g.Index(given)});
  Wire sizes = g.List(sections);
  if (std::ranges::count(sections, -1) > 0)
    sizes = g("Where", {g("Less", {sizes, g.Index(0)}), rest, sizes});
  op.SetAll("Out", g.Add("Split", {x.name, sizes}, {{"axis", axis}}, count));
}

void Unstack(Emitter& g, Call& op) {
  const Value& x = op.In();
  const int axis = x.dims.Axis(op.Int("axis"));
  const std::string_view slot = op.desc().Output("Y").empty() ? "Out" : "Y";
  Names parts;
  for (int64_t i = 0; i < std::ssize(op.desc().Output(slot)); ++i)
    parts.push_back(g.Gather(x, x.rank() > 1 ? g.Index(i) : g.List({i}), axis));
  op.SetAll(slot, parts);
}

void SliceBy(Emitter& g, Call& op, WireView steps) {
  const Wire block =
      g("Slice", {op.In("Input"), op.List("starts"), op.List("ends"), op.List("axes"), steps});
  const Integers removed = op.Ints("decrease_axis");
  op.SetAtLeast1D("Out", removed.empty() ? block : g("Squeeze", {block, g.List(removed)}));
}

void PlainSlice(Emitter& g, Call& op) { SliceBy(g, op, ""); }

void StridedSlice(Emitter& g, Call& op) {
  const Integers steps = op.Ints("strides");
  // Fluid reads the bounds of a negative step in its own way.
  LODFLOW_CHECK(
      op.Flag("ends_from_end") || std::ranges::all_of(steps, [](int64_t step) { return step > 0; }),
      "with a negative step");
  SliceBy(g, op, g.List(steps));
}

void Flip(Emitter& g, Call& op) {
  const Integers axes = op.Ints("axis");
  const Wire back = g.List(Integers(axes.size(), -1));
  const Wire ends = g.List(Integers(axes.size(), std::numeric_limits<int64_t>::min()));
  op.Set(g("Slice", {op.In(), back, ends, g.List(axes), back}));
}

void PickAlong(Emitter& g, Call& op, std::string_view axis) {
  const Wire index = AsVector(g, op.In("Index"));
  op.SetAtLeast1D("Out", g.Gather(op.In(), op.MeansScalar("Index") ? g.Squeeze(index, 0) : index,
                                  op.Int(axis)));
}

void GatherEntries(Emitter& g, Call& op) { PickAlong(g, op, "axis"); }

void IndexSelect(Emitter& g, Call& op) { PickAlong(g, op, "dim"); }

void Take(Emitter& g, Call& op) { op.Set(g.Gather(op.In(), op.In("Index"), op.Int("axis"))); }

void GatherNd(Emitter& g, Call& op) {
  op.SetAtLeast1D("Out", g("GatherND", {op.In(), g.Cast(op.In("Index"), DataType::kInt64)}));
}

void Repeat(Emitter& g, Call& op) { op.Set(g("Tile", {op.In(), g.List(op.Ints("expand_times"))})); }

void Tile(Emitter& g, Call& op) {
  const int rank = op.Result().rank();
  Integers times = op.Ints("repeat_times");
  times.insert(times.begin(), rank - times.size(), 1);
  op.Set(g("Tile", {g.Unsqueeze(op.In(), AxesBetween(0, rank - op.In().rank())), g.List(times)}));
}

// A size of -1 keeps X's, as one of 1 does in ONNX.
void Stretch(Emitter& g, Call& op) { op.Set(g("Expand", {op.In(), g("Abs", {op.List("shape")})})); }

void StretchAs(Emitter& g, Call& op) {
  op.Ignore({"target_shape"});
  op.Set(g("Expand", {op.In(), op.Has("Y") ? g("Shape", {op.In("Y")}) : op.List("target_shape")}));
}

void Surround(Emitter& g, Call& op) {
  const Integers pairs = op.Ints("paddings");
  Integers pads;
  for (const size_t side : {0, 1}) {
    for (size_t i = side; i < pairs.size(); i += 2) pads.push_back(pairs[i]);
  }
  op.Set(g("Pad", {op.In(), g.List(pads), op.Number("pad_value", op.In().dtype)}));
}

void Triangle(Emitter& g, Call& op) {
  op.Set(g("Trilu", {op.In(), g.Index(op.Int("diagonal"))}, {{"upper", op.Flag("lower") ? 0 : 1}}));
}

constexpr Translation kTensorMoves[] = {
    {"broadcast_with", Stretch},
    {"concat", Concatenate},
    {"expand", Repeat},
    {"expand_as_v2", StretchAs},
    {"expand_v2", Stretch},
    {"flatten", Flatten},
    {"flatten2", Flatten},
    {"flatten_contiguous_range", FlattenRange},
    {"flip", Flip},
    {"gather", GatherEntries},
    {"gather_nd", GatherNd},
    {"index_select", IndexSelect},
    {"pad", Surround},
    {"reshape", ReshapeTo},
    {"reshape2", ReshapeTo},
    {"reverse", Flip},
    {"slice", PlainSlice},
    {"split", Split},
    {"squeeze", View},
    {"squeeze2", View},
    {"stack", Stack},
    {"strided_slice", StridedSlice},
    {"take", Take},
    {"tile", Tile},
    {"to_scalar", View},
    {"transpose", Permute},
    {"transpose2", Permute},
    {"tril_triu", Triangle},
    {"unbind", Unstack},
    {"unsqueeze", View},
    {"unsqueeze2", View},
    {"unstack", Unstack},
};

}  // namespace

Translations TensorMoves() { return kTensorMoves; }

}  // namespace lodflow::onnx::exporting
