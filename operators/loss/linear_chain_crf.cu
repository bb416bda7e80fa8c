// The forward algorithm, with α kept as logarithms that are centred at each step:
//
//   α[t][b] = emission[t][b] + log Σ_a exp(α[t-1][a] + move[a][b])
//
// The sum is taken as a product with exp(move), which costs K exponentials and not K². Only a sum
// too small to trust is taken again in log space. The gradient walks back and shares the
// probability of each tag among its predecessors, in proportion to the terms of that sum.
#include "framework/registry.h"
#include "operators/loss/crf.h"

namespace lodflow {
namespace {

template <class T>
struct ScaledChain : Chain<T> {
  // Beside a sum this large, the terms that underflow do not count.
  static constexpr T kTrusted = T(1e-25);

  T* shifts;      // The largest move into each tag.
  T* factors;     // exp(move[a][b] - shifts[b])
  T* transposed;  // The same at [b][a].

  // log Σ_a exp(alpha[a] + extra[a * stride]), by one lane.
  LODFLOW_DEVICE T LogSum(const T* alpha, const T* extra, int64_t stride) const {
    T max = kLowestScore<T>;
    for (int64_t a = 0; a < this->tags; ++a) max = Max(max, alpha[a] + extra[a * stride]);
    T sum = 0;
    for (int64_t a = 0; a < this->tags; ++a) sum += Exp(alpha[a] + extra[a * stride] - max);
    return max + Log(sum);
  }

  // weights = exp(alpha), and sums = weights · factors.
  LODFLOW_DEVICE void SumPredecessors(Team team, const T* alpha, T* weights, T* sums) const {
    this->ForEachTag(team, [&](int64_t a) { weights[a] = Exp(alpha[a]); });
    team.Sync();
    this->Multiply(team, weights, factors, sums);
  }
};

template <class T>
ScaledChain<T> Scale(Context& ctx, InputSlot transition) {
  const int64_t tags = ctx.DimsOf(transition).back();
  T* memory = ctx.Scratch<T>(tags + 2 * tags * tags);
  const ScaledChain<T> chain = {
      {ctx.Read<T>(transition), tags}, memory, memory + tags, memory + tags + tags * tags};
  ForEachRow(
      ctx.device(), tags, 8 * tags, LODFLOW_LAMBDA(int64_t b, Team team) {
        T shift = kLowestScore<T>;
        chain.ForEachTag(team, [&](int64_t a) { shift = Max(shift, chain.moves[a * tags + b]); });
        shift = team.Reduce(shift, [](T x, T y) { return Max(x, y); });
        if (team.lane == 0) chain.shifts[b] = shift;
        chain.ForEachTag(team, [&](int64_t a) {
          const T factor = Exp(chain.moves[a * tags + b] - shift);
          chain.factors[a * tags + b] = chain.transposed[b * tags + a] = factor;
        });
      });
  return chain;
}

// Fills `alpha`, and returns the logarithm of the sum over all paths.
template <class T>
LODFLOW_DEVICE double LogPartition(const ScaledChain<T>& chain, Team team, const T* emission,
                                   int64_t steps, T* alpha, T* weights) {
  double total = 0;
  for (int64_t t = 0; t < steps; ++t, emission += chain.tags, alpha += chain.tags) {
    if (t > 0) chain.SumPredecessors(team, alpha - chain.tags, weights, alpha);
    chain.ForEachTag(team, [&](int64_t b) {
      if (t == 0) {
        alpha[b] = chain.start[b];
      } else if (alpha[b] >= ScaledChain<T>::kTrusted) {
        alpha[b] = chain.shifts[b] + Log(alpha[b]);
      } else {
        alpha[b] = chain.LogSum(alpha - chain.tags, chain.moves + b, chain.tags);
      }
      alpha[b] += emission[b];
    });
    total += chain.Center(team, alpha);
  }
  return total + chain.LogSum(alpha - chain.tags, chain.end, 1);
}

template <class T>
LODFLOW_DEVICE double PathScore(const Chain<T>& chain, Team team, const T* emission,
                                const int64_t* path, int64_t steps, const FaultReporter& faults) {
  double score = 0;
  for (int64_t t = team.lane; t < steps; t += Team::kSize) {
    const int64_t tag = path[t];
    if (!faults.InRange(tag, chain.tags)) continue;
    if (t > 0 && !faults.InRange(path[t - 1], chain.tags)) continue;
    score += emission[t * chain.tags + tag];
    score += t > 0 ? chain.moves[path[t - 1] * chain.tags + tag] : chain.start[tag];
    if (t == steps - 1) score += chain.end[tag];
  }
  return team.Sum(score);
}

constexpr const char* kBadTag = "the label {0} is not one of the {1} tags";

struct LinearChainCrf : CrfOperator {
  explicit LinearChainCrf(const OpDesc* desc) : CrfOperator(desc, 0) {}
  OutputSlot loss = Output("LogLikelihood", "[N, 1]: the negative log-likelihood of each Label.");
  OutputSlot alpha = Output("Alpha", "For the gradient.", kOptional);
  OutputSlot emission_exps = Output("EmissionExps", "Left empty.", kOptional);
  OutputSlot transition_exps = Output("TransitionExps", "Left empty.", kOptional);

  Independence Independent(Context& /*ctx*/) const override {
    return SequenceWise({emission, label, length});
  }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(loss, ctx.TypeOf(emission), {CheckInputs(ctx).count(), 1});
    ctx.ShareDim(emission, alpha);
    ctx.SetShape(emission_exps, ctx.TypeOf(emission), {0});
    ctx.SetShape(transition_exps, ctx.TypeOf(emission), {0});
  }

  template <class T>
  void Compute(Context& ctx) const {
    const SequenceLayout layout = Layout(ctx);
    const Sequences sequences = layout.On(ctx.device());
    const ScaledChain<T> chain = Scale<T>(ctx, transition);
    const FaultReporter faults = ctx.Faults(kBadTag);
    const T* scores = ctx.Read<T>(emission);
    const int64_t* labels = ctx.Read<int64_t>(label);
    if (layout.padded()) ctx.WriteZeroBytes(alpha);
    T* alphas = ctx.WriteOrScratch<T>(alpha, ctx.DimsOf(emission).Product());
    T* weights = ctx.Scratch<T>(sequences.count * chain.tags);
    T* result = ctx.WriteOrScratch<T>(loss, sequences.count);
    ctx.WriteBytes(emission_exps);
    ctx.WriteBytes(transition_exps);
    ForEachRow(
        ctx.device(), sequences.count, Cost(ctx, sequences), LODFLOW_LAMBDA(int64_t i, Team team) {
          const int64_t steps = sequences.Length(i);
          const int64_t at = sequences.First(i) * chain.tags;
          double value = 0;
          if (steps > 0) {
            value = LogPartition(chain, team, scores + at, steps, alphas + at,
                                 weights + i * chain.tags);
            value -=
                PathScore(chain, team, scores + at, labels + sequences.First(i), steps, faults);
          }
          if (team.lane == 0) result[i] = static_cast<T>(Max(value, 0.0));
        });
  }
};

// Turns the probabilities of the tags at one step into those at the step `before`, whose α is
// `alpha`, and adds the probability of each move to `moves`. `work` holds 2K values.
template <class T>
LODFLOW_DEVICE void StepBack(const ScaledChain<T>& chain, Team team, const T* alpha,
                             const T* probabilities, T* before, T* moves, T* work) {
  const int64_t tags = chain.tags;
  T* weights = work;
  T* shares = work + tags;
  chain.SumPredecessors(team, alpha, weights, shares);
  chain.ForEachTag(team, [&](int64_t b) {
    shares[b] = shares[b] >= ScaledChain<T>::kTrusted ? probabilities[b] / shares[b] : T(0);
  });
  team.Sync();
  chain.Multiply(team, shares, chain.transposed, before);
  chain.ForEachTag(team, [&](int64_t a) { before[a] *= weights[a]; });
  for (int64_t a = 0; a < tags; ++a) {
    const T weight = weights[a];
    chain.ForEachTag(team, [&](int64_t b) {
      moves[a * tags + b] += weight * chain.factors[a * tags + b] * shares[b];
    });
  }
  team.Sync();
  for (int64_t b = 0; b < tags; ++b) {
    if (shares[b] != 0 || probabilities[b] == 0) continue;
    const T log_sum = chain.LogSum(alpha, chain.moves + b, tags);
    chain.ForEachTag(team, [&](int64_t a) {
      const T move = probabilities[b] * Exp(alpha[a] + chain.moves[a * tags + b] - log_sum);
      before[a] += move;
      moves[a * tags + b] += move;
    });
  }
  team.Sync();
}

// Rounding would otherwise add up over a long sequence.
template <class T>
LODFLOW_DEVICE void Normalize(const Chain<T>& chain, Team team, T* probabilities) {
  T sum = 0;
  chain.ForEachTag(team, [&](int64_t tag) { sum += probabilities[tag]; });
  sum = team.Sum(sum);
  chain.ForEachTag(team, [&](int64_t tag) { probabilities[tag] /= sum; });
  team.Sync();
}

// The counts of a sequence's transitions. Each stretch of steps has a matrix like Transition to
// itself, so that rounding does not grow with the length.
template <class T>
struct Counts {
  static constexpr int64_t kStretch = 128;

  // The number of a sequence's first matrix, among those of its batch.
  LODFLOW_HOST_DEVICE static int64_t First(const Sequences& sequences, int64_t i) {
    return i + sequences.offsets[i] / kStretch;
  }
  LODFLOW_DEVICE T* At(int64_t step) const { return matrices + step / kStretch * size; }

  T* matrices;
  int64_t size;
};

// How often each score is expected to be used. `transitions` start at 0.
template <class T>
LODFLOW_DEVICE void ExpectedCounts(const ScaledChain<T>& chain, Team team, const T* alpha,
                                   int64_t steps, T* emissions, Counts<T> transitions, T* work) {
  const int64_t tags = chain.tags;
  const int64_t last = (steps - 1) * tags;
  const T log_sum = chain.LogSum(alpha + last, chain.end, 1);
  chain.ForEachTag(team, [&](int64_t tag) {
    emissions[last + tag] = Exp(alpha[last + tag] + chain.end[tag] - log_sum);
  });
  Normalize(chain, team, emissions + last);
  for (int64_t t = steps - 1, at = last; t > 0; --t, at -= tags) {
    StepBack(chain, team, alpha + at - tags, emissions + at, emissions + at - tags,
             transitions.At(t) + 2 * tags, work);
    Normalize(chain, team, emissions + at - tags);
  }
  chain.ForEachTag(team, [&](int64_t tag) {
    transitions.At(0)[tag] = emissions[tag];
    transitions.At(0)[tags + tag] = emissions[last + tag];
  });
  team.Sync();
}

template <class T>
LODFLOW_DEVICE void SubtractPath(int64_t tags, const int64_t* path, int64_t steps,
                                 const FaultReporter& faults, T* emissions, Counts<T> transitions) {
  for (int64_t t = 0; t < steps; ++t) {
    if (!faults.InRange(path[t], tags)) return;
    emissions[t * tags + path[t]] -= 1;
    transitions.At(t)[(t > 0 ? 2 + path[t - 1] : 0) * tags + path[t]] -= 1;
  }
  transitions.At(0)[tags + path[steps - 1]] -= 1;
}

struct LinearChainCrfGrad : CrfOperator {
  explicit LinearChainCrfGrad(const OpDesc* desc) : CrfOperator(desc, 0) {}
  InputSlot alpha = Input("Alpha", "From the forward operator.");
  InputSlot dloss = Input("LogLikelihood@GRAD", "The gradient of LogLikelihood.");
  OutputSlot demission = Output("Emission@GRAD", "The gradient of Emission.", kOptional);
  OutputSlot dtransition = Output("Transition@GRAD", "The gradient of Transition.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dloss, ctx.TypeOf(emission), {CheckInputs(ctx).count(), 1});
    ctx.ExpectSameShape(alpha, emission);
    ctx.ShareShape(emission, demission);
    ctx.ShareShape(transition, dtransition);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const SequenceLayout layout = Layout(ctx);
    const Sequences sequences = layout.On(ctx.device());
    const ScaledChain<T> chain = Scale<T>(ctx, transition);
    const int64_t tags = chain.tags;
    const int64_t size = (tags + 2) * tags;
    const FaultReporter faults = ctx.Faults(kBadTag);
    const T* alphas = ctx.Read<T>(alpha);
    const int64_t* labels = ctx.Read<int64_t>(label);
    const T* scales = ctx.Read<T>(dloss);
    if (layout.padded()) ctx.WriteZeroBytes(demission);
    T* all_emissions = ctx.WriteOrScratch<T>(demission, ctx.DimsOf(emission).Product());
    const int64_t matrices = Counts<T>::First(layout.OnHost(), sequences.count);
    T* all_transitions = ctx.Scratch<T>(matrices * size);
    T* work = ctx.Scratch<T>(sequences.count * 2 * tags);
    ForEachRow(
        ctx.device(), sequences.count, 3 * Cost(ctx, sequences),
        LODFLOW_LAMBDA(int64_t i, Team team) {
          const int64_t steps = sequences.Length(i);
          const int64_t first = sequences.First(i);
          T* emissions = all_emissions + first * tags;
          T* counts = all_transitions + Counts<T>::First(sequences, i) * size;
          const int64_t room = all_transitions + Counts<T>::First(sequences, i + 1) * size - counts;
          const Counts<T> transitions = {counts, size};
          for (int64_t j = team.lane; j < room; j += Team::kSize) counts[j] = 0;
          if (steps == 0) return;
          ExpectedCounts(chain, team, alphas + first * tags, steps, emissions, transitions,
                         work + i * 2 * tags);
          if (team.lane == 0) {
            SubtractPath(tags, labels + first, steps, faults, emissions, transitions);
          }
          team.Sync();
          const T scale = scales[i];
          for (int64_t j = team.lane; j < steps * tags; j += Team::kSize) {
            emissions[j] = MultiplyNoNan(scale, emissions[j]);
          }
          for (int64_t j = team.lane; j < room; j += Team::kSize) {
            counts[j] = MultiplyNoNan(scale, counts[j]);
          }
        });
    if (!ctx.Wants(dtransition)) return;
    ctx.device().SumAxis(kTypeOf<T>, all_transitions, {1, matrices, size}, 1,
                         ctx.Write<T>(dtransition));
  }
};

LODFLOW_OPERATOR(linear_chain_crf, LinearChainCrf, PlainGradient,
                 "The loss of a linear-chain CRF: log Σ exp(score) over all paths, less the score "
                 "of Label. An empty sequence gives 0.");
LODFLOW_KERNELS(linear_chain_crf, LinearChainCrf, float, double);
LODFLOW_OPERATOR(linear_chain_crf_grad, LinearChainCrfGrad, NotDifferentiable,
                 "The gradient of linear_chain_crf: the expected counts, less those of Label.");
LODFLOW_KERNELS(linear_chain_crf_grad, LinearChainCrfGrad, float, double);

}  // namespace
}  // namespace lodflow
