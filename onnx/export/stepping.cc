#include "onnx/export/stepping.h"

#include "onnx/export/ragged.h"

namespace lodflow::onnx::exporting {
namespace {

Wire ArgSort(Emitter& g, WireView keys, bool descending) {
  return g.Add("TopK", {Wire(keys), g.Size(keys, 0)}, {{"largest", descending ? 1 : 0}}, 2)[1];
}

}  // namespace

Wire Ranking(Emitter& g, WireView lengths) { return ArgSort(g, lengths, true); }

Names StepThrough(Emitter& g, WireView lengths, const Names& inputs,
                  const std::vector<Emitter::State>& states,
                  const std::function<Names(const Step&)>& step) {
  const Wire ranking = Ranking(g, lengths), starts = Starts(g, lengths);
  const Wire count = g.Size(lengths, 0);
  const auto body = [&](const Wire& number, const Names& olds) {
    const Wire running = g("ReduceSum", {g.Cast(g("Less", {number, lengths}), DataType::kInt64)});
    const auto shrunk = [&](WireView x) { return g("Slice", {x, g.List({0}), running}); };
    Step now = {number, shrunk(ranking)};
    const Wire rows = g("Add", {g.Gather(starts, now.sequences), number});
    for (const Wire& input : inputs) now.inputs.push_back(g.Gather(input, rows));
    for (const Wire& old : olds) now.states.push_back(shrunk(old));
    Names results = step(now);
    // Loop stacks the outputs, so each step's must have the same shape.
    for (size_t i = states.size(); i < results.size(); ++i)
      results[i] = AppendRows(g, results[i], g("Sub", {count, running}));
    return results;
  };
  Names outputs = g.Loop(Steps(g, lengths), states, body);
  const Wire ranks = ArgSort(g, ranking, false);
  for (Wire& output : outputs) output = UnpadTimeMajor(g, g.Gather(output, ranks, 1), lengths);
  return outputs;
}

}  // namespace lodflow::onnx::exporting
