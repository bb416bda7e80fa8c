// Operators that drop tokens. The sizes of their results depend on the data, so they run on the
// host.
#include <algorithm>

#include "framework/registry.h"
#include "operators/common/host_operator.h"
#include "operators/sequence/layout.h"

namespace lodflow {
namespace {

struct Filtered {
  PooledVector<int64_t> tokens;
  LoD lod;
};

// Keeps the tokens for which `keeps(pointer to the token, its step)`.
template <class Keeps>
Filtered Filter(Context& ctx, InputSlot slot, const SequenceLayout& layout, const Keeps& keeps) {
  ExpectTokens(ctx, slot, layout);
  if (ctx.building()) return {{}, layout.lod()};
  const Sequences sequences = layout.OnHost();
  const int last = layout.lod().NumLevels() - 1;
  const PooledVector<int64_t> tokens = ctx.HostValues(slot);
  PooledVector<int64_t> kept;
  kept.reserve(tokens.size());
  LoDBuilder lod = WithoutLastLengths(layout.lod());
  for (int64_t i = 0; i < sequences.count; ++i) {
    const int64_t before = std::ssize(kept);
    for (int64_t t = 0; t < sequences.Length(i); ++t) {
      const int64_t* token = &tokens[sequences.First(i) + t];
      if (keeps(token, t)) kept.push_back(*token);
    }
    lod.AddLength(last, std::ssize(kept) - before);
  }
  return {std::move(kept), lod.Build()};
}

std::vector<int64_t> Sorted(std::vector<int64_t> values) {
  std::ranges::sort(values);
  return values;
}

//   erasing 2 from [[1, 2, 3], [2]]   gives   [[1, 3], []]
struct SequenceErase : HostOperator {
  using HostOperator::HostOperator;
  InputSlot x = Input("X", "Sequences of integers: [T, 1].", kHostValue);
  OutputSlot out = Output("Out", "The other tokens. The levels above the last stay.");
  std::vector<int64_t> tokens =
      Sorted(Attr("tokens", std::vector<int64_t>(), "The values to drop."));

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    const auto keeps = [&](const int64_t* token, int64_t /*step*/) {
      return !std::ranges::binary_search(tokens, *token);
    };
    const Filtered kept = Filter(ctx, x, {ctx, x, InputSlot()}, keeps);
    SetValues(ctx, out, ctx.TypeOf(x), {kept.lod.NumRows(), 1}, kept.tokens, kept.lod);
  }
};
LODFLOW_OPERATOR(sequence_erase, SequenceErase, NoGradient, "Drops some tokens from sequences.");

//   [[3, 3, 0, 3, 5, 5]]   gives   [[3, 3, 5]]
struct CtcAlign : HostOperator {
  using HostOperator::HostOperator;
  InputSlot input = Input("Input", "Sequences of integers: [T, 1], or padded [N, L].", kHostValue);
  InputSlot input_length =
      Input("InputLength", "N lengths, if Input is padded.", kOptional | kHostValue);
  OutputSlot output = Output("Output", "The labels, in Input's form. There may be no rows.");
  OutputSlot output_length =
      Output("OutputLength", "[N, 1]: their lengths, in Input's type.", kOptional);
  int blank = Attr("blank", 0, "The token to drop.");
  bool merge_repeated = Attr("merge_repeated", true, "Whether equal neighbours first become one.");
  int padding_value = Attr("padding_value", 0, "What a padded Output is filled with.");

  void InferShape(Context& ctx) const override {
    const SequenceLayout layout(ctx, input, input_length);
    const Filtered labels = Filter(ctx, input, layout, [&](const int64_t* token, int64_t step) {
      return *token != blank && !(merge_repeated && step > 0 && *token == token[-1]);
    });
    const DataType type = ctx.TypeOf(input);
    const Sequences sequences = SequencesOf(labels.lod);
    PooledVector<int64_t> lengths(sequences.count);
    for (int64_t i = 0; i < sequences.count; ++i) lengths[i] = sequences.Length(i);
    SetValues(ctx, output_length, type, {layout.count(), 1}, lengths);
    if (!layout.padded()) {
      return SetValues(ctx, output, type, {labels.lod.NumRows(), 1}, labels.tokens, labels.lod);
    }

    PooledVector<int64_t> padded(ctx.building() ? 0 : ctx.DimsOf(input).Product(), padding_value);
    for (int64_t i = 0; i < sequences.count; ++i) {
      std::copy_n(labels.tokens.begin() + sequences.First(i), lengths[i],
                  padded.begin() + layout.OnHost().First(i));
    }
    SetValues(ctx, output, type, ctx.DimsOf(input), padded);
  }
};
LODFLOW_OPERATOR(ctc_align, CtcAlign, NoGradient,
                 "Turns CTC paths into labels: merges equal neighbours, then drops blanks.");

}  // namespace
}  // namespace lodflow
