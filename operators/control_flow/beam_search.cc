// One step of a beam search, and the walk back through all steps. A step's results have two
// levels: the prefixes of each source, and the continuations of each prefix.
//
//   [[[a, b], []], [[c]]]   The first source kept two continuations of its first prefix.
#include <algorithm>
#include <cmath>

#include "framework/registry.h"
#include "operators/common/host_operator.h"
#include "operators/sequence/layout.h"

namespace lodflow {
namespace {

void ExpectReals(Context& ctx, InputSlot slot, DataType type) {
  LODFLOW_CHECK(type >= DataType::kFloat32, "{} is {}, but must be float32 or float64",
                ctx.Name(slot), type);
}

struct Candidate {
  int64_t row;
  int64_t id;
  double score;

  // NaN beats all numbers, as in top_k, so that it shows in the result.
  bool Beats(const Candidate& other) const {
    if (std::isnan(score) || std::isnan(other.score)) return !std::isnan(other.score);
    return score > other.score || (score == other.score && row > other.row);
  }
};

// The best candidates so far, best first.
class Beam {
 public:
  explicit Beam(int size) : size_(size) {}

  // As in Fluid, one that ties with the last of a full beam replaces it.
  void Offer(const Candidate& candidate) {
    if (std::ssize(kept) == size_) {
      if (kept.back().Beats(candidate)) return;
      kept.pop_back();
    }
    auto place = kept.end();
    while (place != kept.begin() && candidate.Beats(place[-1])) --place;
    kept.insert(place, candidate);
  }

  PooledVector<Candidate> kept;

 private:
  int size_;
};

struct BeamSearch : HostOperator {
  using HostOperator::HostOperator;
  InputSlot pre_ids = Input("pre_ids", "The last id of each prefix: [P, 1].", kHostValue);
  InputSlot pre_scores = Input("pre_scores", "The score of each prefix: [P, 1].", kHostValue);
  InputSlot ids =
      Input("ids", "int64 [P, K]: the candidates. By default, 0 to K - 1.", kOptional | kHostValue);
  InputSlot scores = Input("scores", "[P, K]. Its LoD groups the prefixes by source.", kHostValue);
  OutputSlot selected_ids = Output("selected_ids", "int64 [n, 1]: by prefix, then best first.");
  OutputSlot selected_scores = Output("selected_scores", "[n, 1]: their accumulated scores.");
  OutputSlot parent_idx =
      Output("parent_idx", "int32 [n]: the row of each one's prefix.", kOptional);
  int level = RequiredAttr<int>("level", "The level of the LoD that lists the sources.");
  int beam_size = RequiredAttr<int>("beam_size", "How many candidates each source keeps.");
  int end_id = RequiredAttr<int>("end_id", "A prefix that ends in this id offers only itself.");
  bool is_accumulated =
      Attr("is_accumulated", true, "If false, a candidate's score is pre_score + ln(score).");

  void CheckInputs(Context& ctx) const {
    LODFLOW_CHECK(beam_size > 0, "beam_size is {}, but must be positive", beam_size);
    ExpectIntegers(ctx, pre_ids);
    ExpectReals(ctx, scores, ctx.TypeOf(scores));
    ctx.ExpectType(pre_scores, ctx.TypeOf(scores));
    for (const InputSlot slot : {pre_ids, pre_scores}) {
      LODFLOW_CHECK(MayEqual(ctx.DimsOf(slot).Product(), ctx.DimsOf(scores)[0]),
                    "{} must have one value for each row of {}", ctx.Name(slot), ctx.Name(scores));
    }
    if (ctx.Has(ids)) ctx.ExpectShape(ids, DataType::kInt64, ctx.DimsOf(scores));
  }

  // What a source keeps of its `rows`: nothing, once all that it would keep has ended.
  template <class T>
  void Select(Context& ctx, Range rows, const PooledVector<int64_t>& last_ids, Beam& beam) const {
    const int64_t width = ctx.DimsOf(scores).Around(0).inner;
    const T* before = ctx.Read<T>(pre_scores);
    const T* offered = ctx.Read<T>(scores);
    const auto* names = ctx.ReadIfAny<int64_t>(ids);
    beam.kept.clear();
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (last_ids[row] == end_id) {
        beam.Offer({row, end_id, before[row]});
        continue;
      }
      for (int64_t k = 0, at = row * width; k < width; ++k, ++at) {
        const T score = is_accumulated ? offered[at] : before[row] + std::log(offered[at]);
        beam.Offer({row, names != nullptr ? names[at] : k, score});
      }
    }
    if (!ctx.RunsFluids())
      std::erase_if(beam.kept, [](const Candidate& c) { return c.score == -INFINITY; });
    const auto ended = [&](const Candidate& c) { return last_ids[c.row] == end_id; };
    if (std::ranges::all_of(beam.kept, ended)) beam.kept.clear();
  }

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx);
    LoDBuilder builder(2);
    PooledVector<int64_t> chosen, parents;
    PooledVector<double> chosen_scores;
    const int64_t sources = ctx.building() ? 0 : ctx.LoDOf(scores).NumElements(level);
    const PooledVector<int64_t> last_ids =
        ctx.building() ? PooledVector<int64_t>() : ctx.HostValues(pre_ids);
    Beam beam(beam_size);
    for (int64_t source = 0; source < sources; ++source) {
      const Range rows = ctx.LoDOf(scores).Rows(level, {source, source + 1});
      VisitAmong<float, double>(ctx.TypeOf(scores),
                                [&]<class T>(T) { Select<T>(ctx, rows, last_ids, beam); });
      builder.AddLength(0, rows.size());
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t before = std::ssize(chosen);
        for (const Candidate& candidate : beam.kept) {
          if (candidate.row != row) continue;
          chosen.push_back(candidate.id);
          chosen_scores.push_back(candidate.score);
          parents.push_back(row);
        }
        builder.AddLength(1, std::ssize(chosen) - before);
      }
    }
    const LoD lod = builder.Build();
    const int64_t count = ctx.AtRunTime(std::ssize(chosen));
    SetValues(ctx, selected_ids, DataType::kInt64, {count, 1}, chosen, lod);
    SetValues(ctx, selected_scores, ctx.TypeOf(scores), {count, 1}, chosen_scores, lod);
    SetValues(ctx, parent_idx, DataType::kInt32, {count}, parents);
  }
};

LODFLOW_OPERATOR(beam_search, BeamSearch, NoGradient,
                 "Keeps the best continuations of the prefixes of each source. On a tie the later "
                 "prefix wins. A score of -∞ bans a candidate, and NaN counts as the best. A "
                 "source whose best have all ended keeps none. Runs on the host.");

// The results of one step, on the host.
struct BeamStep {
  LoD lod;
  const int64_t* ids;
  const Tensor* scores;

  double Score(int64_t row) const {
    return scores->dtype() == DataType::kFloat32 ? scores->data<float>()[row]
                                                 : scores->data<double>()[row];
  }
  Range RowsOf(int64_t source) const { return lod.Rows(0, {source, source + 1}); }
  int64_t ParentOf(int64_t row) const { return SequencesOf(lod).Holding(row); }
};

struct BeamSearchDecode : HostOperator {
  using HostOperator::HostOperator;
  InputSlot ids = Input("Ids", "An array with the selected_ids of each step.", kHostValue);
  InputSlot scores = Input("Scores", "An array with their scores.", kHostValue);
  OutputSlot sentence_ids =
      Output("SentenceIds", "int64 [n]: the hypotheses of each source, best first.");
  OutputSlot sentence_scores = Output("SentenceScores", "[n]: the score at each of those tokens.");
  int beam_size = RequiredAttr<int>("beam_size", "Not needed: all hypotheses are returned.");
  int end_id = RequiredAttr<int>("end_id", "It is kept only as the last token.");

  PooledVector<BeamStep> Steps(Context& ctx) const {
    const auto& id_array = ctx.Input<TensorArray>(ids);
    const auto& score_array = ctx.Input<TensorArray>(scores);
    LODFLOW_CHECK(id_array.size() == score_array.size(), "{} has {} steps, but {} has {}",
                  ctx.Name(ids), id_array.size(), ctx.Name(scores), score_array.size());
    PooledVector<BeamStep> steps;
    for (int64_t t = 0; t < id_array.size(); ++t) {
      const LoDTensor& tokens = id_array.Written(t);
      const LoDTensor& values = score_array.Written(t);
      ExpectReals(ctx, scores, values.dtype());
      LODFLOW_CHECK(tokens.NumLevels() == 2 && tokens.numel() == tokens.dims()[0] &&
                        values.numel() == tokens.numel(),
                    "step {} has the ids {} and the scores {}, but needs two LoD levels and one "
                    "of each in a row",
                    t, Describe(tokens), Describe(values));
      LODFLOW_CHECK(t == 0 || (tokens.NumElements(0) == steps[0].lod.NumElements(0) &&
                               tokens.NumElements(1) == steps.back().lod.NumRows()),
                    "step {} has the LoD {}, which does not continue {}", t, tokens.lod(),
                    steps.back().lod);
      steps.push_back({tokens.lod(), tokens.data<int64_t>(), &values});
    }
    return steps;
  }

  struct Sentences {
    PooledVector<int64_t> ids;
    PooledVector<double> scores;
    LoDBuilder lod{2};
  };

  // Adds the hypothesis that ends in a row of the last of `steps`.
  void AddHypothesis(std::span<const BeamStep> steps, int64_t row, Sentences& sentences) const {
    const int64_t first = std::ssize(sentences.ids);
    for (auto step = steps.rbegin(); step != steps.rend(); row = (step++)->ParentOf(row)) {
      if (step->ids[row] == end_id && step != steps.rbegin()) continue;
      sentences.ids.push_back(step->ids[row]);
      sentences.scores.push_back(step->Score(row));
    }
    std::reverse(sentences.ids.begin() + first, sentences.ids.end());
    std::reverse(sentences.scores.begin() + first, sentences.scores.end());
    sentences.lod.AddLength(1, std::ssize(sentences.ids) - first);
  }

  void AddSource(Context& ctx, std::span<const BeamStep> steps, int64_t source,
                 Sentences& sentences) const {
    const size_t all_steps = steps.size();
    while (steps.size() > 1 && steps.back().RowsOf(source).size() == 0) {
      steps = steps.first(steps.size() - 1);
    }
    const Range rows = steps.back().RowsOf(source);
    PooledVector<std::pair<double, int64_t>> ranked;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      // If its source stopped early, a prefix that has not ended had only banned continuations.
      const bool dead_end = steps.size() < all_steps && steps.back().ids[row] != end_id;
      if (dead_end && !ctx.RunsFluids()) continue;
      const double score = steps.back().Score(row);
      ranked.emplace_back(std::isnan(score) ? -INFINITY : -score, row);
    }
    std::ranges::sort(ranked);
    for (const auto& [cost, row] : ranked) AddHypothesis(steps, row, sentences);
    sentences.lod.AddLength(0, std::ssize(ranked));
  }

  void InferShape(Context& ctx) const override {
    const PooledVector<BeamStep> steps = Steps(ctx);
    Sentences sentences;
    for (int64_t source = 0; !steps.empty() && source < steps[0].lod.NumElements(); ++source) {
      AddSource(ctx, steps, source, sentences);
    }
    const DataType type = steps.empty() ? ctx.Input<TensorArray>(scores).Prototype().dtype()
                                        : steps[0].scores->dtype();
    const LoD lod = sentences.lod.Build();
    SetValues(ctx, sentence_ids, DataType::kInt64, {lod.NumRows()}, sentences.ids, lod);
    SetValues(ctx, sentence_scores, type, {lod.NumRows()}, sentences.scores, lod);
  }
};

LODFLOW_OPERATOR(beam_search_decode, BeamSearchDecode, NoGradient,
                 "Follows the steps of a beam search back into whole hypotheses. Ties keep the "
                 "order of their rows. Runs on the host.");

}  // namespace
}  // namespace lodflow
