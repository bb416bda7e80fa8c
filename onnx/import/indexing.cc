// Operators that choose elements by indices or by masks.
#include "onnx/import/translation.h"

namespace lodflow::onnx::importing {
namespace {

// How many axes each tuple of indices covers.
int DepthOf(const Value& indices) {
  if (indices.size(-1) == kUnknown) throw Unsupported{"indices whose last axis varies"};
  LODFLOW_CHECK(indices.size(-1) <= Dims::kMaxRank, "its indices have the shape {}",
                indices.dims());
  return static_cast<int>(indices.size(-1));
}

Value PositionsOfTuples(const Value& x, const Value& indices, int64_t shared) {
  return Emit("positions_nd", {{"X", x}, {"Index", indices}},
              {{"batch_dims", shared}, {"depth", DepthOf(indices)}})
      .WithRank(indices.rank() - 1);
}

Value TranslateGatherND(N n) {
  const int64_t shared = n.Int("batch_dims", 0);
  const Value positions = PositionsOfTuples(n[0], n[1], shared);
  return Take(Flatten(n[0], 0, static_cast<int>(shared) + DepthOf(n[1])), positions);
}

// `positions` count among the first `axes` axes.
Value Scattered(N n, const Value& positions, int axes) {
  const Value updates = positions.rank() == 0 ? Unsqueeze(n[2], Integers{0}) : n[2];
  return Cast(
      Emit("put", {{"X", Widened(n[0])}, {"Index", positions}, {"Updates", Widened(updates)}},
           {{"axes", axes},
            {"reduction", n.Choice("reduction", {"none", "add", "mul", "max", "min"})}}),
      n[0].dtype());
}

Value TranslateScatterElements(N n) {
  const Value positions = Emit("positions_along_axis", {{"X", n[0]}, {"Index", n[1]}},
                               {{"axis", n[0].Axis(n.Int("axis", 0))}});
  return Scattered(n, positions, n[0].rank());
}

Value TranslateOneHot(N n) {
  const Value depth = Cast(AsScalar(n[1]), DataType::kInt64);
  Value ids = Cast(n[0], DataType::kInt64);
  if (n.opset() >= 11) ids = Where(ids < 0, ids + depth, ids);
  ids = Unsqueeze(ids, Integers{n.Int("axis", -1)});
  const Value classes = Unsqueeze(Arange(depth), Iota(1, ids.rank() - ids.Axis(n.Int("axis", -1))));
  return Where(Equal(ids, classes), Take(n[2], 1), Take(n[2], 0));
}

Value TranslateTrilu(N n) {
  const Value x = n[0], columns = Arange(SizeOf(x, -1));
  Value edge = Unsqueeze(Arange(SizeOf(x, -2)), Integers{1});
  if (n[1]) edge = edge + AsScalar(n[1]);
  return Where(Apply(n.Flag("upper", true) ? "greater_equal" : "less_equal", columns, edge), x,
               Like(x, 0));
}

Value TranslateReverseSequence(N n) {
  const int time = n[0].Axis(n.Int("time_axis", 0)), batch = n[0].Axis(n.Int("batch_axis", 1));
  LODFLOW_CHECK(time + batch == 1, "its two axes must be 0 and 1");
  const Value steps = Unsqueeze(Arange(SizeOf(n[0], time)), Integers{batch});
  const Value lengths = Unsqueeze(n[1], Integers{time});
  const Value order = Where(steps < lengths, lengths - 1 - steps, steps);
  return Take(Flatten(n[0], 0, 2),
              Emit("positions_along_axis",
                   {{"X", Full(Slice(Shape(n[0]), 0, 0, 2), DataType::kBool, 0)}, {"Index", order}},
                   {{"axis", time}}));
}

Value NonZeroOf(const Value& x) { return Emit("nonzero", {{"X", Cast(x, DataType::kBool)}}); }

Value TranslateCompress(N n) {
  const Value chosen = AsVector(NonZeroOf(n[1]));
  return n.Has("axis") ? Take(n[0], chosen, n.Int("axis")) : Take(AsVector(n[0]), chosen);
}

}  // namespace

Translations IndexingTranslations() {
  return {
      {"Compress", 2, "axis", TranslateCompress},
      {"Gather", 2, "axis", [](N n) { return Take(n[0], n[1], n.Int("axis", 0)); }},
      {"GatherElements", 2, "axis",
       [](N n) { return TakeAlongAxis(n[0], n[1], n.Int("axis", 0)); }},
      {"GatherND", 2, "batch_dims", TranslateGatherND},
      {"NonZero", 1, "", [](N n) { return NonZeroOf(n[0]); }},
      {"OneHot", 3, "axis", TranslateOneHot},
      {"ReverseSequence", 2, "batch_axis time_axis", TranslateReverseSequence},
      {"Scatter", 3, "axis", TranslateScatterElements},
      {"ScatterElements", 3, "axis reduction", TranslateScatterElements},
      {"ScatterND", 3, "reduction",
       [](N n) { return Scattered(n, PositionsOfTuples(n[0], n[1], 0), DepthOf(n[1])); }},
      {"Trilu", 2, "upper", TranslateTrilu},
  };
}

}  // namespace lodflow::onnx::importing
