// Viterbi's algorithm. The forward walk keeps only the best scores, which needs no branches. The
// walk back then finds the best predecessor of just the one tag that is on the path.
#include "framework/registry.h"
#include "operators/loss/crf.h"

namespace lodflow {
namespace {

// The lowest tag with the largest scores[tag] + extra[tag * stride].
template <class T>
LODFLOW_DEVICE int64_t BestTag(const Chain<T>& chain, Team team, const T* scores, const T* extra,
                               int64_t stride) {
  struct Choice {
    T score;
    int tag;
  };
  Choice best = {-std::numeric_limits<T>::infinity(), 0};
  chain.ForEachTag(team, [&](int64_t tag) {
    const T score = scores[tag] + extra[tag * stride];
    if (score > best.score) best = {score, static_cast<int>(tag)};
  });
  const auto better = [](Choice a, Choice b) {
    return b.score > a.score || (b.score == a.score && b.tag < a.tag) ? b : a;
  };
  return team.Reduce(best, better).tag;
}

// best[t][b] is the score of the best path that has the tag b at step t, less that of any tag.
// Returns false if a score is NaN or +∞, so that no path is best.
template <class T>
LODFLOW_DEVICE bool BestScores(const Chain<T>& chain, Team team, const T* emission, int64_t steps,
                               T* best) {
  bool comparable = true;
  for (int64_t t = 0; t < steps; ++t, emission += chain.tags, best += chain.tags) {
    if (t > 0) chain.BestMoves(team, best - chain.tags, best);
    const T* before = t > 0 ? best : chain.start;
    chain.ForEachTag(team, [&](int64_t tag) { best[tag] = before[tag] + emission[tag]; });
    comparable &= chain.Center(team, best) <= std::numeric_limits<T>::max();
  }
  return comparable;
}

// The same question for all of Transition.
template <class T>
LODFLOW_DEVICE bool IsComparable(const Chain<T>& chain, Team team) {
  const auto score = [&](int64_t j) { return chain.start[j]; };
  return TeamMax<T>(team, (chain.tags + 2) * chain.tags, score) <= std::numeric_limits<T>::max();
}

struct CrfDecoding : CrfOperator {
  explicit CrfDecoding(const OpDesc* desc) : CrfOperator(desc, kOptional) {}
  OutputSlot path = Output("ViterbiPath",
                           "int64 [T, 1], or [N, L] padded with 0: the best tags. With Label, 1 "
                           "where they equal it and 0 elsewhere.");

  Independence Independent(Context& /*ctx*/) const override {
    return SequenceWise({emission, label, length});
  }

  void InferShape(Context& ctx) const override {
    const bool padded = CheckInputs(ctx).padded();
    ctx.SetShape(path, DataType::kInt64, StepDims(ctx));
    if (!padded) ctx.ShareLoD(emission, path);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const SequenceLayout layout = Layout(ctx);
    const Sequences sequences = layout.On(ctx.device());
    const Chain<T> chain(ctx.Read<T>(transition), ctx.DimsOf(emission).back());
    const T* scores = ctx.Read<T>(emission);
    const int64_t* labels = ctx.ReadIfAny<int64_t>(label);
    T* best = ctx.Scratch<T>(ctx.DimsOf(emission).Product());
    int64_t* result = layout.padded() ? ctx.WriteZeros<int64_t>(path) : ctx.Write<int64_t>(path);
    const FaultReporter faults =
        ctx.Faults("sequence {0} has no best path, since Emission or Transition holds NaN or +∞");
    ForEachRow(
        ctx.device(), sequences.count, Cost(ctx, sequences), LODFLOW_LAMBDA(int64_t i, Team team) {
          const int64_t first = sequences.First(i);
          const int64_t last = first + sequences.Length(i) - 1;
          const bool comparable = BestScores(chain, team, scores + first * chain.tags,
                                             sequences.Length(i), best + first * chain.tags);
          if (!comparable || (i == 0 && !IsComparable(chain, team))) faults.Raise(i, 0);
          int64_t tag = 0;
          for (int64_t row = last; row >= first; --row) {
            const T* here = best + row * chain.tags;
            tag = row == last ? BestTag(chain, team, here, chain.end, 1)
                              : BestTag(chain, team, here, chain.moves + tag, chain.tags);
            if (team.lane == 0) result[row] = labels != nullptr ? labels[row] == tag : tag;
          }
        });
  }
};

LODFLOW_OPERATOR(
    crf_decoding, CrfDecoding, NoGradient,
    "The best path of tags through each sequence of a linear-chain CRF. Ties go to the "
    "lowest tag.");
LODFLOW_KERNELS(crf_decoding, CrfDecoding, float, double);

}  // namespace
}  // namespace lodflow
