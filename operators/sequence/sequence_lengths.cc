//   [[[a], [b, c]], [[d]]]   has the lengths [2, 1] at level 0, and [1, 2, 1] at level 1
#include "framework/registry.h"

namespace lodflow {
namespace {

struct SequenceLengths : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A batch of sequences.", kShapeOnly);
  OutputSlot out = Output("Out", "int64 [N], on the host: each element's length. No LoD.");
  int level = Attr("level", -1, "The level; a negative one counts from the last.");

  bool RunsOnHost() const override { return true; }

  std::span<const int64_t> Offsets(Context& ctx) const {
    const LoD& lod = ctx.LoDOf(x);
    LODFLOW_CHECK(level >= -lod.NumLevels() && level < lod.NumLevels(),
                  "level is {}, but {} has {} LoD level(s)", level, ctx.Name(x), lod.NumLevels());
    return lod[level < 0 ? level + lod.NumLevels() : level];
  }

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, DataType::kInt64, {ctx.AtRunTime(std::ssize(Offsets(ctx)) - 1)});
  }

  void Compute(Context& ctx) const {
    const std::span<const int64_t> offsets = Offsets(ctx);
    auto* lengths = ctx.Write<int64_t>(out);
    for (size_t i = 1; i < offsets.size(); ++i) lengths[i - 1] = offsets[i] - offsets[i - 1];
  }
};

LODFLOW_OPERATOR(sequence_lengths, SequenceLengths, NoGradient,
                 "The lengths of one level of a LoD, in elements of the next level or in rows.");

}  // namespace
}  // namespace lodflow
