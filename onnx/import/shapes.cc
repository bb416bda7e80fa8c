// Operators that change a tensor's shape, or cut, join and pad it.
#include "onnx/import/graph_importer.h"

namespace lodflow::onnx::importing {
namespace {

Value ElementOf(const Value& vector, int64_t i) { return Slice(vector, 0, i, i + 1); }

// A list for some axes as one for all, with `others` for the rest.
Value ForAllAxes(const Value& list, const Value& axes, int rank, int64_t others) {
  return Put(Constant(Integers(rank, others)), axes, list);
}

Value TranslateSqueeze(N n) {
  Value x = n[0];
  const Value axes = n.InputOr(1, "axes");
  if (axes && axes.numel() != 0) return Squeeze(x, AsVector(axes));
  Integers ones;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Value is_one = Equal(SizeOf(x, axis), Constant(Integers{1}));
    const Decision decision = n.importer().Decide({&n.node(), axis}, is_one, x.rank() == 1);
    if (decision.holds) ones.push_back(axis);
    x = decision.Guard(x);
  }
  return Squeeze(x, ones);
}

Value TranslateFlatten(N n) {
  const int64_t given = n.Int("axis", 1);
  const int axis = given == n[0].rank() ? n[0].rank() : n[0].Axis(given);
  return Flatten(Flatten(n[0], axis, n[0].rank() - axis), 0, axis);
}

Value TranslateTranspose(N n) {
  Integers reversed = Iota(0, n[0].rank());
  std::ranges::reverse(reversed);
  return Transpose(n[0], n.Ints("perm", reversed));
}

Value TranslateSlice(N n) {
  const Value x = n[0], starts = n.InputOr(1, "starts"), ends = n.InputOr(2, "ends");
  Value axes = n.InputOr(3, "axes");
  if (!axes) {
    LODFLOW_CHECK(starts.numel() >= 0 && starts.numel() <= x.rank(),
                  "it must have a known number of starts, at most {}", x.rank());
    axes = Constant(Iota(0, starts.numel()));
  }
  if (axes.is_constant()) return Slice(x, axes.integers(), starts, ends, n[4]);
  return Slice(x, Iota(0, x.rank()), ForAllAxes(starts, axes, x.rank(), 0),
               ForAllAxes(ends, axes, x.rank(), kToTheEnd),
               n[4] ? ForAllAxes(n[4], axes, x.rank(), 1) : Value());
}

Values TranslateSplit(N n) {
  const int axis = n[0].Axis(n.Int("axis", 0)), count = n.outputs();
  LODFLOW_CHECK(count > 0 && n.Int("num_outputs", count) == count,
                "num_outputs is not its number of outputs");
  const Value size = SizeOf(n[0], axis), sizes = n.InputOr(1, "split");
  LODFLOW_CHECK(!sizes || MayEqual(sizes.numel(), count), "it has {} outputs, but {} sizes", count,
                sizes.numel());
  const Value each = (size + (count - 1)) / count;
  Values bounds = {Constant(Integers{0})};
  for (int i = 0; i < count; ++i)
    bounds.push_back(bounds.back() + (sizes ? ElementOf(Cast(sizes, DataType::kInt64), i) : each));
  // Only with num_outputs may the last part be smaller.
  const Value fits =
      n.Has("num_outputs") ? Constant(DataType::kBool, 1) : Equal(bounds.back(), size);
  LODFLOW_CHECK(!fits.IsAll(0), "its parts do not add up to the size {}", n[0].size(axis));
  const Value x = Checked(n[0], fits, "its parts do not add up to the size of the axis");
  Values parts;
  for (int i = 0; i < count; ++i) parts.push_back(Slice(x, {axis}, bounds[i], bounds[i + 1]));
  return parts;
}

Value TranslateTile(N n) {
  if (n[0].rank() == 0) return n[0];
  LODFLOW_CHECK(MayEqual(n[1].numel(), n[0].rank()), "it must have a count for each axis");
  return Emit("tile", {{"X", n[0]}, {"RepeatTimes", n[1]}},
              {{"repeat_times", Integers(n[0].rank(), 1)}});
}

// The cells of an axis that stand for positions outside it.
Value Mirrored(const std::string& mode, const Value& positions, const Value& size) {
  const Value last = size - 1;
  if (mode == "edge") return Min(Max(positions, Like(size, 0)), last);
  if (mode == "wrap") return Mod(positions, size);
  const Value period = Max(last + last, Like(size, 1)), phase = Mod(positions, period);
  return Min(phase, period - phase);
}

Value PadAxis(Value x, int axis, Value before, Value after, const std::string& mode,
              const Value& filler) {
  const Value zero = Like(before, 0);
  const Value first = Max(-before, zero), cut = Max(-after, zero);
  const auto cropped = [&](const Value& y) {
    return first.IsAll(0) && cut.IsAll(0) ? y : Slice(y, {axis}, first, SizeOf(y, axis) - cut);
  };
  before = Max(before, zero);
  after = Max(after, zero);
  if (mode == "constant") return cropped(PadWith(x, axis, before, after, filler));
  x = cropped(x);
  const Value size = SizeOf(x, axis);
  Values parts = {x};
  if (!before.IsAll(0))
    parts.insert(parts.begin(), Take(x, Mirrored(mode, Arange(before) - before, size), axis));
  if (!after.IsAll(0)) parts.push_back(Take(x, Mirrored(mode, Arange(after) + size, size), axis));
  return Concat(parts, axis);
}

Value TranslatePad(N n) {
  Value x = n[0];
  const int rank = x.rank();
  const std::string mode = n.Choice("mode", {"constant", "reflect", "edge", "wrap"});
  const Value given = n.InputOr(2, "value");
  const Value filler = given && given.numel() != 0 ? Cast(AsScalar(given), x.dtype()) : Like(x, 0);
  const Value pads = Cast(n.InputOr(1, "pads"), DataType::kInt64),
              axes = n[3] ? n[3] : Constant(Iota(0, rank));
  LODFLOW_CHECK(axes.numel() >= 0 && MayEqual(pads.numel(), 2 * axes.numel()),
                "it must have two pads for each axis");
  if (axes.numel() == 0) return x;
  const Value before = ForAllAxes(Slice(pads, 0, 0, axes.numel()), axes, rank, 0);
  const Value after = ForAllAxes(Slice(pads, 0, axes.numel(), kToTheEnd), axes, rank, 0);
  if (mode == "constant" && filler.IsAll(0) && before.is_constant() && after.is_constant()) {
    const Integers paddings =
        AsVector(Concat({Unsqueeze(before, Integers{1}), Unsqueeze(after, Integers{1})}, 1))
            .integers();
    if (std::ranges::min(paddings) >= 0)
      return Cast(Emit("pad", {{"X", Widened(x)}}, {{"paddings", paddings}}), x.dtype());
  }
  for (int axis = 0; axis < rank; ++axis)
    x = PadAxis(x, axis, ElementOf(before, axis), ElementOf(after, axis), mode, filler);
  return x;
}

Value TranslateSize(N n) {
  return Reduce("reduce_prod", Concat({Constant(Integers{1}), Shape(n[0])}), {0}, false);
}

}  // namespace

Translations ShapeTranslations() {
  return {
      {"Concat", Translation::kAny, "axis", [](N n) { return Concat(n.inputs(), n.Int("axis")); }},
      {"Expand", 2, "", [](N n) { return Broadcast(n[0], n[1]); }},
      {"Flatten", 1, "axis", TranslateFlatten},
      {"Pad", 4, "mode pads value", TranslatePad},
      {"Reshape", 2, "allowzero", [](N n) { return Reshape(n[0], n[1], n.Flag("allowzero")); }},
      {"Shape", 1, "end start",
       [](N n) { return Slice(Shape(n[0]), 0, n.Int("start", 0), n.Int("end", kToTheEnd)); }},
      {"Size", 1, "", TranslateSize},
      {"Slice", 5, "axes ends starts", TranslateSlice},
      {"Split", 2, "axis num_outputs split", TranslateSplit},
      {"Squeeze", 2, "axes", TranslateSqueeze},
      {"Tile", 2, "", TranslateTile},
      {"Transpose", 1, "perm", TranslateTranspose},
      {"Unsqueeze", 2, "axes", [](N n) { return Unsqueeze(n[0], n.InputOr(1, "axes")); }},
  };
}

}  // namespace lodflow::onnx::importing
