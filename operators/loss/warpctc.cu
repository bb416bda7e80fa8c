// Connectionist temporal classification. A path moves through the states
//
//   blank, label[0], blank, label[1], ..., blank
//
// and at each step stays, moves on by one, or skips a blank between two different labels. α sums
// over the paths up to a state and β over those from it on. Both are logarithms in float64, since
// they grow with the length. A Team walks one sequence, and its lanes share the states.
#include "framework/registry.h"
#include "operators/nn/softmax.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

constexpr double kImpossible = -std::numeric_limits<double>::infinity();

LODFLOW_DEVICE inline double LogSum(double a, double b, double c) {
  const double max = Max(Max(a, b), c);
  return max == kImpossible ? max : max + Log(Exp(a - max) + Exp(b - max) + Exp(c - max));
}

// The rows of Logits. The padded form is [L, N, C].
struct Frames {
  Sequences sequences;

  LODFLOW_DEVICE int64_t Row(int64_t i, int64_t t) const {
    return sequences.pitch == Sequences::kPacked ? sequences.offsets[i] + t
                                                 : t * sequences.count + i;
  }
};

// The steps and states of one sequence.
template <class T>
struct Lattice {
  Team team;
  Frames frames;
  int64_t sequence;
  int64_t steps;
  int64_t states;
  int64_t classes;
  int32_t blank;
  const int32_t* label;
  const T* logits;
  const Normalizer<T>* normalizers;

  LODFLOW_DEVICE int32_t ClassOf(int64_t s) const { return s % 2 == 0 ? blank : label[s / 2]; }
  LODFLOW_DEVICE bool CanSkipTo(int64_t s) const {
    return s >= 2 && s < states && ClassOf(s) != ClassOf(s - 2);
  }
  LODFLOW_DEVICE int64_t Row(int64_t t) const { return frames.Row(sequence, t); }

  LODFLOW_DEVICE bool LabelIsValid(const FaultReporter& faults) const {
    int bad = 0;
    for (int64_t k = team.lane; k < states / 2; k += Team::kSize) {
      if (label[k] >= 0 && label[k] < classes && label[k] != blank) continue;
      faults.Raise(label[k], classes);
      ++bad;
    }
    return team.Sum(bad) == 0;
  }

  // Whether there is a step for each label, and for a blank between equal ones.
  LODFLOW_DEVICE bool LabelFits() const {
    int repeats = 0;
    for (int64_t k = 1 + team.lane; k < states / 2; k += Team::kSize) {
      if (label[k] == label[k - 1]) ++repeats;
    }
    return states / 2 + team.Sum(repeats) <= steps;
  }

  // Calls `visit(s, the log-probability of its class at step t)` for each state.
  template <class Visit>
  LODFLOW_DEVICE void ForEachState(int64_t t, const Visit& visit) const {
    const T* row = logits + Row(t) * classes;
    const Normalizer<T> normalizer = normalizers[Row(t)];
    const double shift = static_cast<double>(normalizer.max) + Log<double>(normalizer.sum);
    for (int64_t s = team.lane; s < states; s += Team::kSize) visit(s, row[ClassOf(s)] - shift);
    team.Sync();
  }

  // Fills `alpha`, and returns the log-probability of the label.
  LODFLOW_DEVICE double Forward(double* alpha) const {
    ForEachState(0, [&](int64_t s, double own) { alpha[s] = s < 2 ? own : kImpossible; });
    for (int64_t t = 1; t < steps; ++t, alpha += states) {
      ForEachState(t, [&](int64_t s, double own) {
        alpha[states + s] = own + LogSum(alpha[s], s > 0 ? alpha[s - 1] : kImpossible,
                                         CanSkipTo(s) ? alpha[s - 2] : kImpossible);
      });
    }
    const double total =
        LogSum(alpha[states - 1], states > 1 ? alpha[states - 2] : kImpossible, kImpossible);
    team.Sync();
    return total;
  }

  // Replaces α by the probability of being in each state. `betas` holds two steps.
  LODFLOW_DEVICE void Backward(double total, double* alpha, double* betas) const {
    for (int64_t t = steps - 1; t >= 0; --t) {
      double* beta = betas + t % 2 * states;
      const double* next = betas + (t + 1) % 2 * states;
      ForEachState(t, [&](int64_t s, double own) {
        double rest = s >= states - 2 ? 0 : kImpossible;
        if (t < steps - 1) {
          rest = LogSum(next[s], s + 1 < states ? next[s + 1] : kImpossible,
                        CanSkipTo(s + 2) ? next[s + 2] : kImpossible);
        }
        beta[s] = own + rest;
        alpha[t * states + s] = Exp(alpha[t * states + s] + rest - total);
      });
    }
  }

  // Here lanes share the steps, since several states may have one class.
  LODFLOW_DEVICE void Subtract(const double* probabilities, T* gradient) const {
    for (int64_t t = team.lane; t < steps; t += Team::kSize) {
      T* row = gradient + Row(t) * classes;
      for (int64_t s = 0; s < states; ++s) row[ClassOf(s)] -= probabilities[t * states + s];
    }
  }

  LODFLOW_DEVICE void Clear(T* gradient) const {
    for (int64_t t = 0; t < steps; ++t) {
      for (int64_t c = team.lane; c < classes; c += Team::kSize) gradient[Row(t) * classes + c] = 0;
    }
  }
};

struct CtcBase : Operator {
  CtcBase(const OpDesc* desc, unsigned flags)
      : Operator(desc),
        logits(Input("Logits", "Scores before the softmax: [T, C], or padded [L, N, C].", flags)) {}
  InputSlot logits;

  SequenceLayout FramesOf(Context& ctx, InputSlot lengths) const {
    const int rank = ctx.Has(lengths) ? 3 : 2;
    LODFLOW_CHECK(ctx.DimsOf(logits).rank() == rank, "{} has the shape {}, but must be {}",
                  ctx.Name(logits), ctx.DimsOf(logits), rank == 3 ? "[L, N, C]" : "[T, C]");
    return {ctx, logits, lengths, true};
  }
};

struct WarpCtc : CtcBase {
  explicit WarpCtc(const OpDesc* desc) : CtcBase(desc, 0) {}
  InputSlot label = Input("Label", "N sequences of int32 classes: one column, or padded [N, M].");
  InputSlot logits_length =
      Input("LogitsLength", "N lengths, if Logits is padded.", kOptional | kHostValue);
  InputSlot label_length =
      Input("LabelLength", "N lengths, if Label is padded.", kOptional | kHostValue);
  OutputSlot loss =
      Output("Loss", "[N, 1]: -log of each label's probability; 0 if it has too few steps.");
  OutputSlot gradient = Output("WarpCTCGrad", "For the gradient.", kOptional);
  int blank = Attr("blank", 0, "The class that stands for no label.");
  bool norm_by_times = Attr("norm_by_times", false, "Divides only the gradient by the length.");

  // Padded logits are time-major, so their first axis is not the batch.
  Independence Independent(Context& ctx) const override {
    return SequenceWise({logits, label, label_length}).If(!ctx.Has(logits_length));
  }

  void InferShape(Context& ctx) const override {
    const int64_t count = FramesOf(ctx, logits_length).count();
    const int64_t classes = ctx.DimsOf(logits).back();
    LODFLOW_CHECK(blank >= 0 && (classes == kUnknown || blank < classes),
                  "blank is {}, but there are {} classes", blank, classes);
    const SequenceLayout labels(ctx, label, label_length);
    ctx.ExpectType(label, DataType::kInt32);
    ExpectTokens(ctx, label, labels);
    LODFLOW_CHECK(MayEqual(labels.count(), count), "{} has {} sequences, but {} has {}",
                  ctx.Name(label), labels.count(), ctx.Name(logits), count);
    ctx.SetShape(loss, ctx.TypeOf(logits), {count, 1});
    ctx.ShareDim(logits, gradient);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t classes = ctx.DimsOf(logits).back();
    const AxisSplit rows = {ctx.DimsOf(logits).Product() / classes, classes, 1};
    const T* scores = ctx.Read<T>(logits);
    T* softmax = ctx.WriteOrScratch<T>(gradient, rows.outer * classes);
    auto* normalizers = ctx.Scratch<Normalizer<T>>(rows.outer);
    ForEachRow(
        ctx.device(), rows.outer, 4 * classes, LODFLOW_LAMBDA(int64_t row, Team team) {
          const Normalizer<T> normalizer = Softmax(Line(rows, row, team), scores, softmax);
          if (team.lane == 0) normalizers[row] = normalizer;
        });

    const SequenceLayout frame_layout = FramesOf(ctx, logits_length);
    const SequenceLayout label_layout(ctx, label, label_length);
    const int64_t count = frame_layout.count();
    // Each sequence has room for two steps of β, and all of α.
    PooledVector<int64_t> room(count + 1);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t states = 2 * label_layout.OnHost().Length(i) + 1;
      room[i + 1] = room[i] + (2 + frame_layout.OnHost().Length(i)) * states;
    }
    const int64_t* starts = ctx.Upload(room);
    auto* work = ctx.Scratch<double>(room.back());
    const Frames frames = {frame_layout.On(ctx.device())};
    const Sequences labels = label_layout.On(ctx.device());
    const auto* tokens = ctx.Read<int32_t>(label);
    const int32_t blank_class = blank;
    const bool differentiate = ctx.Wants(gradient);
    const FaultReporter faults =
        ctx.Faults("the label {0} must be one of the {1} classes, and not the blank");
    T* result = ctx.WriteOrScratch<T>(loss, count);
    ForEachRow(
        ctx.device(), count, 64 * room.back() / (count + 1), LODFLOW_LAMBDA(int64_t i, Team team) {
          const Lattice<T> lattice = {.team = team,
                                      .frames = frames,
                                      .sequence = i,
                                      .steps = frames.sequences.Length(i),
                                      .states = 2 * labels.Length(i) + 1,
                                      .classes = classes,
                                      .blank = blank_class,
                                      .label = tokens + labels.First(i),
                                      .logits = scores,
                                      .normalizers = normalizers};
          double* betas = work + starts[i];
          double* alpha = betas + 2 * lattice.states;
          const bool walk = lattice.LabelIsValid(faults) && lattice.steps > 0;
          const double total = walk ? lattice.Forward(alpha) : kImpossible;
          const bool too_short = total == kImpossible && !(walk && lattice.LabelFits());
          // Rounding can take a probability just above 1.
          if (team.lane == 0) result[i] = too_short ? T(0) : static_cast<T>(Max(0.0, -total));
          if (!differentiate) return;
          if (total == kImpossible) return lattice.Clear(softmax);
          lattice.Backward(total, alpha, betas);
          lattice.Subtract(alpha, softmax);
        });
  }
};

struct WarpCtcGrad : CtcBase {
  explicit WarpCtcGrad(const OpDesc* desc) : CtcBase(desc, kShapeOnly) {}
  InputSlot logits_length =
      Input("LogitsLength", "As in the forward operator.", kOptional | kHostValue);
  InputSlot gradient = Input("WarpCTCGrad", "From the forward operator.");
  InputSlot dloss = Input("Loss@GRAD", "The gradient of Loss.");
  OutputSlot dlogits = Output("Logits@GRAD", "The gradient of Logits.", kOptional);
  bool norm_by_times = Attr("norm_by_times", false, "Divides the gradient by the length.");

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dloss, ctx.TypeOf(logits), {FramesOf(ctx, logits_length).count(), 1});
    ctx.ExpectSameShape(gradient, logits);
    ctx.ShareShape(logits, dlogits);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const SequenceLayout layout = FramesOf(ctx, logits_length);
    const Frames frames = {layout.On(ctx.device())};
    const int64_t classes = ctx.DimsOf(logits).back();
    const bool by_length = norm_by_times;
    const T* unscaled = ctx.Read<T>(gradient);
    const T* scales = ctx.Read<T>(dloss);
    T* result = layout.padded() ? ctx.WriteZeros<T>(dlogits) : ctx.Write<T>(dlogits);
    ForEachPosition(
        ctx.device(), layout.lod(), classes, 1, LODFLOW_LAMBDA(const Position& p) {
          const T scale = scales[p.sequence] / static_cast<T>(by_length ? p.end - p.begin : 1);
          const int64_t at = frames.Row(p.sequence, p.row - p.begin) * classes;
          for (int64_t c = p.first; c < p.last; ++c)
            result[at + c] = MultiplyNoNan(scale, unscaled[at + c]);
        });
  }
};

LODFLOW_DIFFERENTIABLE(
    warpctc, WarpCtc, WarpCtcGrad,
    "The CTC loss: -log of the probability of all paths that give the label once "
    "repeats are merged and blanks dropped.");

}  // namespace
}  // namespace lodflow
