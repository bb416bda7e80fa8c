// Paddle 2's form of Viterbi's algorithm, which also gives the score of the best path. Scores add
// up in float64, so that their error does not grow with the length.
#include "framework/registry.h"
#include "operators/sequence/layout.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct ScoredTag {
  double score;
  int tag;
};

// The lowest tag with the largest scores[tag] + extra[tag * stride]. NaN is the largest.
template <class T>
LODFLOW_DEVICE ScoredTag Best(const double* scores, int tags, const T* extra, int64_t stride) {
  ScoredTag best = {0, 0};
  for (int tag = 0; tag < tags && best.score == best.score; ++tag) {
    const double score = scores[tag] + (extra != nullptr ? extra[tag * stride] : T(0));
    if (tag == 0 || !(score <= best.score)) best = {score, tag};
  }
  return best;
}

struct ViterbiDecode : Operator {
  using Operator::Operator;
  InputSlot emission = Input("Input", "[N, L, tags]: the score of each tag at each step.");
  InputSlot transition =
      Input("Transition", "[tags, tags]: that of a row's tag before a column's.");
  InputSlot length = Input("Length", "N integers: the steps that are not padding.", kHostValue);
  OutputSlot scores = Output("Scores",
                             "[N]: the score of each best path. An empty one has the best score "
                             "of a first step, as in Paddle.",
                             kOptional);
  OutputSlot path = Output("Path", "int64 [N, the longest length], padded with 0.", kOptional);
  bool has_ends = Attr("include_bos_eos_tag", true,
                       "Whether the last row of Transition is added at the first step, and the "
                       "row before it at the last.");

  void InferShape(Context& ctx) const override {
    const DataType type = ctx.TypeOf(emission);
    ctx.ExpectShape(emission, type, {kUnknown, kUnknown, kUnknown});
    const int64_t tags = ctx.DimsOf(emission)[2];
    ctx.ExpectShape(transition, type, {tags, tags});
    LODFLOW_CHECK(tags == kUnknown || tags >= (has_ends ? 2 : 1), "{} has too few tags: {}",
                  ctx.Name(emission), tags);
    const SequenceLayout layout(ctx, emission, length);
    ctx.SetShape(scores, type, {layout.count()});
    ctx.SetShape(path, DataType::kInt64,
                 {layout.count(), ctx.AtRunTime(LongestSequence(layout.lod()))});
  }

  template <class T>
  void Compute(Context& ctx) const {
    const SequenceLayout layout(ctx, emission, length);
    const Sequences sequences = layout.On(ctx.device());
    const int tags = ctx.DimsOf(emission)[2];
    const int64_t longest = LongestSequence(layout.lod());
    const T* emitted = ctx.Read<T>(emission);
    const T* moves = ctx.Read<T>(transition);
    const T* start = has_ends ? moves + int64_t{tags - 1} * tags : nullptr;
    const T* end = has_ends ? moves + int64_t{tags - 2} * tags : nullptr;
    double* running = ctx.Scratch<double>(sequences.count * 2 * tags);
    int* predecessors = ctx.Scratch<int>(layout.lod().NumRows() * tags);
    T* totals = ctx.WriteZeros<T>(scores);
    int64_t* paths = ctx.WriteZeros<int64_t>(path);
    if (sequences.pitch == 0) return;
    ForEachRow(
        ctx.device(), sequences.count, (longest + 1) * tags * tags,
        LODFLOW_LAMBDA(int64_t i, Team team) {
          const int64_t steps = sequences.Length(i);
          const T* own = emitted + sequences.First(i) * tags;
          int* from = predecessors + sequences.offsets[i] * tags;
          double* now = running + i * 2 * tags;
          double* next = now + tags;
          for (int tag = team.lane; tag < tags; tag += Team::kSize) {
            now[tag] = double{own[tag]} + (start != nullptr ? start[tag] : T(0));
          }
          team.Sync();
          for (int64_t t = 1; t < steps; ++t) {
            for (int tag = team.lane; tag < tags; tag += Team::kSize) {
              const ScoredTag best = Best(now, tags, moves + tag, tags);
              next[tag] = best.score + own[t * tags + tag];
              from[t * tags + tag] = best.tag;
            }
            double* const old = now;
            now = next;
            next = old;
            team.Sync();
          }
          if (team.lane != 0) return;
          ScoredTag best = Best(now, tags, steps > 0 ? end : nullptr, 1);
          if (totals != nullptr) totals[i] = static_cast<T>(best.score);
          for (int64_t t = steps - 1; paths != nullptr && t >= 0; --t) {
            paths[i * longest + t] = best.tag;
            if (t > 0) best.tag = from[t * tags + best.tag];
          }
        });
  }
};

LODFLOW_OPERATOR(viterbi_decode, ViterbiDecode, NoGradient,
                 "The best path of tags through each sequence of a padded batch, and its score. "
                 "Ties go to the lowest tag.");
LODFLOW_KERNELS(viterbi_decode, ViterbiDecode, float, double);

}  // namespace
}  // namespace lodflow
