#include "onnx/export/ragged.h"

namespace lodflow::onnx::exporting {
namespace {

Wire LargestOf(Emitter& g, WireView lengths, int64_t at_least) {
  return g("ReduceMax", {g.Concat({Wire(lengths), g.List({at_least})}, 0)});
}

// [2, T]: the sequence and the position of each row.
Wire Coordinates(Emitter& g, WireView lengths) {
  return g("NonZero", {Mask(g, lengths, Steps(g, lengths))});
}

// [N, steps]: the row at each step, as if no sequence ended.
Wire RowAtStep(Emitter& g, WireView lengths, WireView steps) {
  return g("Add", {g.Unsqueeze(Starts(g, lengths), {1}), g.Range(steps)});
}

}  // namespace

Wire Longest(Emitter& g, WireView lengths) { return LargestOf(g, lengths, 0); }

Wire Steps(Emitter& g, WireView lengths) { return LargestOf(g, lengths, 1); }

Wire Starts(Emitter& g, WireView lengths) {
  return g("CumSum", {lengths, g.Index(0)}, {{"exclusive", 1}});
}

Wire Mask(Emitter& g, WireView lengths, WireView steps) {
  return g("Less", {g.Range(steps), g.Unsqueeze(lengths, {-1})});
}

Wire SequenceOfRow(Emitter& g, WireView lengths) {
  return g.Gather(Coordinates(g, lengths), g.Index(0));
}

Wire PositionOfRow(Emitter& g, WireView lengths) {
  return g.Gather(Coordinates(g, lengths), g.Index(1));
}

Wire RowsOfRanges(Emitter& g, WireView starts, WireView lengths) {
  return g("Add", {g.Gather(starts, SequenceOfRow(g, lengths)), PositionOfRow(g, lengths)});
}

Wire AppendRows(Emitter& g, WireView x, WireView count, WireView fill) {
  return g("Pad", {x, g.Concat({g.List({0}), Wire(count)}, 0), fill, g.List({0})});
}

Wire GatherOr(Emitter& g, WireView x, WireView rows, WireView valid, WireView fill) {
  const Wire extended = AppendRows(g, x, g.List({1}), fill);
  return g.Gather(extended, g("Where", {valid, rows, g.Index(-1)}));
}

Wire Pad(Emitter& g, WireView x, WireView lengths, WireView steps, WireView fill) {
  return GatherOr(g, x, RowAtStep(g, lengths, steps), Mask(g, lengths, steps), fill);
}

Wire Unpad(Emitter& g, WireView padded, WireView lengths) {
  return g("GatherND", {padded, g.Transpose(Coordinates(g, lengths), {1, 0})});
}

Wire PadTimeMajor(Emitter& g, WireView x, WireView lengths, WireView steps) {
  const Wire rows = g.Transpose(RowAtStep(g, lengths, steps), {1, 0});
  return GatherOr(g, x, rows, g.Transpose(Mask(g, lengths, steps), {1, 0}));
}

Wire UnpadTimeMajor(Emitter& g, WireView padded, WireView lengths) {
  const Wire swapped = g.Gather(Coordinates(g, lengths), g.List({1, 0}));
  return g("GatherND", {padded, g.Transpose(swapped, {1, 0})});
}

Wire Neighbours(Emitter& g, const Value& x, const Integers& offsets, WireView fill) {
  const Wire& lengths = x.sequences.lengths;
  const Wire positions = g("Add", {g.Unsqueeze(PositionOfRow(g, lengths), {1}), g.List(offsets)});
  const Wire sequence = g.Unsqueeze(SequenceOfRow(g, lengths), {1});
  const Wire inside = g("And", {g("GreaterOrEqual", {positions, g.Index(0)}),
                                g("Less", {positions, g.Gather(lengths, sequence)})});
  return GatherOr(g, x, g("Add", {g.Gather(Starts(g, lengths), sequence), positions}), inside,
                  fill);
}

Wire Reversed(Emitter& g, WireView x, WireView lengths) {
  const Wire lasts = g("Sub", {g("Add", {Starts(g, lengths), lengths}), g.Index(1)});
  return g.Gather(
      x, g("Sub", {g.Gather(lasts, SequenceOfRow(g, lengths)), PositionOfRow(g, lengths)}));
}

Value TakeItems(Emitter& g, Value x, WireView items) {
  Wire rows(items);
  if (x.has_sequences()) {
    const Wire starts = g.Gather(Starts(g, x.sequences.lengths), items);
    x.sequences = {g.Gather(x.sequences.lengths, items)};
    rows = RowsOfRanges(g, starts, x.sequences.lengths);
  }
  x.name = g.Gather(x, rows);
  x.dims[0] = kUnknown;
  return x;
}

Wire AsVector(Emitter& g, const Value& integers) {
  const Wire flat = integers.rank() == 1 ? integers.name : g.Reshape(integers, {-1});
  return integers.dtype == DataType::kInt64 ? flat : g.Cast(flat, DataType::kInt64);
}

}  // namespace lodflow::onnx::exporting
