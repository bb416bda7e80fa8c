// Connectionist temporal classification.
#include "framework/registry.h"
#include "operators/loss/ctc_lattice.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

// The rows of Logits. The padded form is [L, N, C].
struct Frames {
  Sequences sequences;

  LODFLOW_DEVICE int64_t Row(int64_t i, int64_t t) const {
    return sequences.pitch == Sequences::kPacked ? sequences.offsets[i] + t
                                                 : t * sequences.count + i;
  }
  LODFLOW_DEVICE int64_t Stride() const { return Row(0, 1) - Row(0, 0); }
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
    // Each sequence has room for two steps of α or β, and all of α.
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
    bool* has_path = ctx.Scratch<bool>(count);
    const int64_t cost = 16 * room.back() / (count + 1);
    ForEachLongRow(
        ctx.device(), count, cost, LODFLOW_LAMBDA(int64_t i, BlockTeam team) {
          const int64_t first = frames.Row(i, 0);
          const CtcLattice<T> lattice = {.team = team,
                                         .steps = frames.sequences.Length(i),
                                         .states = 2 * labels.Length(i) + 1,
                                         .classes = classes,
                                         .blank = blank_class,
                                         .label = tokens + labels.First(i),
                                         .logits = scores + first * classes,
                                         .softmax = softmax + first * classes,
                                         .normalizers = normalizers + first,
                                         .stride = frames.Stride()};
          double* recent = team.Quick(2 * lattice.states, work + starts[i]);
          double* alpha = work + starts[i] + 2 * lattice.states;
          const bool walk = lattice.LabelIsValid(faults) && lattice.steps > 0;
          const ScaledNumber total =
              walk ? lattice.Forward(alpha, recent) : ScaledNumber{0, Mitchell::kZero};
          const bool possible = total.exponent != Mitchell::kZero;
          const bool too_short = !possible && !(walk && lattice.LabelFits());
          if (team.lane == 0) {
            // Rounding can take a probability just above 1.
            const double log = Log(total.mantissa) + total.exponent * std::numbers::ln2;
            result[i] = too_short ? T(0) : static_cast<T>(Max(0.0, -log));
            has_path[i] = possible;
          }
          if (differentiate && possible) lattice.Backward(total, alpha, recent);
        });
    if (!differentiate) return;

    // The gradient is the softmax, less the probability of the states that have each class.
    ForEachPosition(
        ctx.device(), frame_layout.lod(), 1, cost * count / (rows.outer + 1) / 8 + 1,
        LODFLOW_LAMBDA(const Position& p) {
          const int64_t t = p.row - p.begin, length = labels.Length(p.sequence);
          T* row = softmax + frames.Row(p.sequence, t) * classes;
          if (!has_path[p.sequence]) {
            for (int64_t c = 0; c < classes; ++c) row[c] = 0;
            return;
          }
          const double* shares = work + starts[p.sequence] + (2 + t) * (2 * length + 1);
          const int32_t* own = tokens + labels.First(p.sequence);
          double blanks = shares[2 * length];
          for (int64_t k = 0; k < length; ++k) {
            blanks += shares[2 * k];
            row[own[k]] -= shares[2 * k + 1];
          }
          row[blank_class] -= blanks;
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
