#include "onnx/export/cells.h"

#include "onnx/export/ragged.h"

namespace lodflow::onnx::exporting {
namespace {

// Reorders the blocks of rows, and adds the axis of the directions. A runtime does this once, when
// it folds constants.
Wire InGateOrder(Emitter& g, const Wire& x, const Integers& gates, int64_t width) {
  if (x.empty()) return "";
  Names blocks;
  for (const int64_t gate : gates)
    blocks.push_back(g.Slice(x, 0, gate * width, (gate + 1) * width));
  return g.Unsqueeze(g.Concat(blocks, 0), {0});
}

}  // namespace

// ONNX does not say what a length of 0 means, and ONNX Runtime crashes on a batch of no sequences.
// So such a batch gets an empty one, and an empty one takes a step through the padding. The results
// of both are left out.
CellResults RunCell(Emitter& g, const Cell& cell, WireView x, WireView lengths, DataType dtype) {
  const Wire count = g.Size(lengths, 0);
  const Wire missing = g.Cast(g("Equal", {count, g.Index(0)}), DataType::kInt64);
  const Wire filled = AppendRows(g, lengths, missing);
  const auto ordered = [&](const Wire& of) { return InGateOrder(g, of, cell.gates, cell.width); };
  Names inputs = {
      PadTimeMajor(g, x, filled, Steps(g, lengths)), ordered(cell.input_weight),
      ordered(cell.weight),
      cell.bias.empty() ? "" : g.Concat({ordered(cell.input_bias), ordered(cell.bias)}, 1),
      g.Cast(g("Max", {filled, g.Index(1)}), DataType::kInt32)};
  for (const Wire& first : cell.firsts)
    inputs.push_back(first.empty() ? "" : g.Unsqueeze(AppendRows(g, first, missing), {0}));
  inputs.push_back(InGateOrder(g, cell.peepholes, {0, 2, 1}, cell.width));
  Attributes attributes = cell.attributes;
  attributes["hidden_size"] = cell.width;
  attributes["direction"] = cell.reverse ? "reverse" : "forward";
  const Names outputs = g.Add(cell.type, inputs, attributes, 1 + cell.firsts.size());

  CellResults results = {UnpadTimeMajor(g, g.Squeeze(outputs[0], 1), lengths)};
  const Wire ran = g.Unsqueeze(g("Greater", {lengths, g.Index(0)}), {1});
  for (size_t i = 0; i < cell.firsts.size(); ++i) {
    const Wire last = g("Slice", {g.Squeeze(outputs[i + 1], 0), g.List({0}), count});
    const Wire first = cell.firsts[i].empty() ? g.Number(dtype, 0) : cell.firsts[i];
    results.lasts.push_back(g("Where", {ran, last, first}));
  }
  return results;
}

}  // namespace lodflow::onnx::exporting
