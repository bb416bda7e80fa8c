// Viterbi's algorithm, as one loop forward and one back.
#include <limits>

#include "onnx/export/families.h"
#include "onnx/export/ragged.h"

namespace lodflow::onnx::exporting {
namespace {

// The scores of starting with a tag, of ending with it, and at [a, b] of b after a.
struct Chain {
  Wire start;
  Wire end;
  Wire moves;
};

// The best tag for each row of `emission`, as [T, 1]. ArgMax gives a tie to the lowest.
Wire BestPath(Emitter& g, const Value& emission, const Chain& chain) {
  const Wire& lengths = emission.sequences.lengths;
  const Wire steps = Steps(g, lengths);
  const Wire scores = PadTimeMajor(g, emission, lengths, steps);
  const Wire last_step = g.Unsqueeze(g("Sub", {lengths, g.Index(1)}), {1});
  const Wire lowest = g.Number(emission.dtype, std::numeric_limits<float>::lowest());

  // choices[t, n, b] is the tag of sequence n at step t, if it has the tag b at step t + 1.
  const auto forward = [&](const Wire& t, const Names& before) -> Names {
    const Wire sums = g("Add", {before[0], g.Gather(scores, t)});
    // Long sequences would lose precision if the scores were left to grow.
    const Wire best = g("Sub", {sums, g("Max", {g("ReduceMax", {sums, g.List({1})}), lowest})});
    const Wire moved = g("Add", {g.Unsqueeze(best, {2}), chain.moves});
    const Wire going_on = g("ArgMax", {moved}, {{"axis", 1}, {"keepdims", 0}});
    const Wire ending = g("ArgMax", {g("Add", {best, chain.end})}, {{"axis", 1}});
    return {g.Reduce("ReduceMax", moved, 1),
            g("Where", {g("Equal", {last_step, t}), ending, going_on})};
  };
  const Wire start = g("Expand", {chain.start, g("Shape", {scores}, {{"start", 1}})});
  const Wire choices = g.Loop(steps, {{start, emission.dtype}}, forward)[0];

  const auto backward = [&](const Wire& from_end, const Names& later) -> Names {
    const Wire here = g.Gather(choices, g("Sub", {g.Index(-1), from_end}));
    const Wire tag = g("GatherElements", {here, later[0]}, {{"axis", 1}});
    return {tag, tag};
  };
  const Wire any_tag = g("Expand", {g.Index(0), g("Shape", {last_step})});
  const Wire tags = g.Loop(steps, {{any_tag, DataType::kInt64}}, backward)[0];
  return UnpadTimeMajor(g, g.Gather(tags, g("Sub", {g.Index(-1), g.Range(steps)})), lengths);
}

// An input that is padded, with its lengths in the input Length.
Value Unpadded(Emitter& g, Call& op, std::string_view slot) {
  const Value& padded = op.In(slot);
  const Wire lengths = AsVector(g, op.In("Length"));
  return {Unpad(g, padded, lengths), padded.dtype, {kUnknown, padded.dims.back()}, {lengths}};
}

void CrfDecoding(Emitter& g, Call& op) {
  const bool padded = op.Has("Length");
  const Value emission = padded ? Unpadded(g, op, "Emission") : op.Ragged("Emission");
  const Value& transition = op.In("Transition");
  Wire path = BestPath(g, emission,
                       {g.Gather(transition, g.Index(0)), g.Gather(transition, g.Index(1)),
                        g.Slice(transition, 0, 2, std::numeric_limits<int64_t>::max())});
  if (op.Has("Label")) {
    const Value label = padded ? Unpadded(g, op, "Label") : op.In("Label");
    path = g.Cast(g("Equal", {path, g.Reshape(label, {-1, 1})}), DataType::kInt64);
  }
  if (padded)
    path = Pad(g, g.Squeeze(path, 1), emission.sequences.lengths, g.Size(op.In("Emission"), 1));
  op.Set("ViterbiPath", path);
}

// [N]: the sum of the scores along each sequence's `tags`, which are [T].
Wire ScoreOfPath(Emitter& g, const Value& emission, const Chain& chain, const Wire& tags) {
  const Wire& lengths = emission.sequences.lengths;
  const Value path = {tags, DataType::kInt64, {kUnknown}, {lengths}};
  const Wire column = g.Unsqueeze(tags, {1}), none = g.Index(-1);
  // The start stands for a tag before the first, and the end is added where none follows.
  const Wire arrivals = g.Concat({chain.moves, g.Unsqueeze(chain.start, {0})}, 0);
  const Wire arrived = g("GatherND", {arrivals, Neighbours(g, path, {-1, 0}, none)});
  const Wire is_last = g("Equal", {g.Squeeze(Neighbours(g, path, {1}, none), 1), none});
  const Wire emitted = g.Squeeze(g("GatherElements", {emission, column}, {{"axis", 1}}), 1);
  const Wire terms =
      g("Add", {g("Add", {arrived, emitted}), GatherOr(g, chain.end, tags, is_last)});
  return g.Reduce("ReduceSum", Pad(g, terms, lengths, Steps(g, lengths)), 1);
}

void ViterbiDecode(Emitter& g, Call& op) {
  const Value emission = Unpadded(g, op, "Input");
  const Wire& lengths = emission.sequences.lengths;
  const Value& moves = op.In("Transition");
  const Wire zeros = g("Expand", {g.Number(moves.dtype, 0), g.Size(moves, 0)});
  const Chain chain =
      op.Flag("include_bos_eos_tag")
          ? Chain{g.Gather(moves, g.Index(-1)), g.Gather(moves, g.Index(-2)), moves.name}
          : Chain{zeros, zeros, moves.name};
  const Wire tags = g.Squeeze(BestPath(g, emission, chain), 1);
  op.Set("Path", Pad(g, tags, lengths, Longest(g, lengths)));

  const Wire first_step = g("Add", {g.Gather(op.In("Input"), g.Index(0), 1), chain.start});
  op.Set("Scores",
         g("Where", {g("Greater", {lengths, g.Index(0)}), ScoreOfPath(g, emission, chain, tags),
                     g.Reduce("ReduceMax", first_step, 1)}));
}

constexpr Translation kCrfs[] = {
    {"crf_decoding", CrfDecoding},
    {"viterbi_decode", ViterbiDecode},
};

}  // namespace

Translations Crfs() { return kCrfs; }

}  // namespace lodflow::onnx::exporting
