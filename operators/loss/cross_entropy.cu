#include "framework/registry.h"
#include "operators/common/axis_loops.h"
#include "operators/common/shape_record.h"
#include "operators/common/team_sums.h"
#include "platform/expression.h"

namespace lodflow {
namespace {

constexpr const char* kBadLabel = "label {0} is outside the {1} classes";

// As in Fluid, a probability of 0 costs 1e20 and not ∞, so that a weight of 0 cancels it.
template <class T>
LODFLOW_DEVICE T Surprise(T p) {
  return Min(-Log(p), T(1e20));
}

// The operators with a 2 in their name take only hard labels.
struct Labels {
  Labels(Operator& op, bool hard_only)
      : slot(op.Input("Label", hard_only ? "int64 classes, [..., 1]."
                                         : "int64 classes, [..., 1]; or a weight for each class.")),
        soft(!hard_only && op.Attr("soft_label", false, "Whether Label holds weights.")),
        ignored(op.Attr("ignore_index", int64_t{-100}, "A class whose loss is 0.")) {}

  // Checks Label, and returns the shape of the loss. If Label lacks the last axis, so does that.
  Dims LossDims(Context& ctx, DataType dtype, const Dims& scores) const {
    const int last = scores.rank() - 1;
    const bool bare = !soft && ctx.DimsOf(slot).rank() == last;
    const Dims loss = bare ? WithoutAxis(scores, last) : scores.With(last, 1);
    ctx.ExpectShape(slot, soft ? dtype : DataType::kInt64, soft ? scores : loss);
    return loss;
  }

  InputSlot slot;
  bool soft;
  int64_t ignored;
};

template <bool kSecond>
struct CrossEntropy : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Probabilities, with the classes on the last axis.");
  Labels labels{*this, kSecond};
  OutputSlot y = Output("Y", "The loss of each row, with X's LoD. It is at most 1e20.");
  OutputSlot match =
      kSecond ? Output("MatchX", "X[Label], for the gradient.", kOptional) : OutputSlot();
  ShapeRecord record{*this, kSecond};

  Independence Independent(Context& ctx) const override {
    return RowWise({x, labels.slot}).If(ctx.DimsOf(x).rank() > 1);
  }

  void InferShape(Context& ctx) const override {
    ctx.ExpectAligned(labels.slot, x);
    const Dims loss = labels.LossDims(ctx, ctx.TypeOf(x), ctx.DimsOf(x));
    ctx.ShareShape(x, y, loss);
    ctx.SetShape(match, ctx.TypeOf(x), loss);
    record.Infer(ctx, x);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t rows = ctx.Output<Tensor>(y)->numel();
    const int64_t classes = ctx.DimsOf(x).back();
    const T* p = ctx.Read<T>(x);
    T* losses = ctx.Write<T>(y);
    record.Write(ctx);
    if (labels.soft) {
      const T* weights = ctx.Read<T>(labels.slot);
      ForEachRow(
          ctx.device(), rows, classes * 8, LODFLOW_LAMBDA(int64_t row, Team team) {
            const T loss = TeamSum<T>(team, classes, [&](int64_t j) {
              return MultiplyNoNan(weights[row * classes + j], Surprise(p[row * classes + j]));
            });
            if (team.lane == 0) losses[row] = loss;
          });
      return;
    }
    const int64_t* truth = ctx.Read<int64_t>(labels.slot);
    const int64_t ignored = labels.ignored;
    T* matches = ctx.Write<T>(match);
    const FaultReporter faults = ctx.Faults(kBadLabel);
    ForEachStrip(
        ctx.device(), rows, 1, 8, LODFLOW_LAMBDA(int64_t row, int64_t, int) {
          const bool counts = truth[row] != ignored && faults.InRange(truth[row], classes);
          const T chance = counts ? p[row * classes + truth[row]] : 0;
          losses[row] = counts ? Surprise(chance) : 0;
          if (matches != nullptr) matches[row] = chance;
        });
  }
};

// dx is -dy / p at the label and 0 elsewhere. `p` is X, or with `matched` just X[Label].
template <class T>
void HardGradient(Context& ctx, const Labels& labels, const T* p, bool matched, InputSlot dloss,
                  OutputSlot din) {
  const int64_t classes = ctx.Output<Tensor>(din)->dims().back();
  const int64_t* truth = ctx.Read<int64_t>(labels.slot);
  const int64_t ignored = labels.ignored;
  const T* dy = ctx.Read<T>(dloss);
  T* dx = ctx.WriteZeros<T>(din);
  const FaultReporter faults = ctx.Faults(kBadLabel);
  ForEachStrip(
      ctx.device(), ctx.Input<Tensor>(dloss).numel(), 1, 8,
      LODFLOW_LAMBDA(int64_t row, int64_t, int) {
        if (truth[row] == ignored || !faults.InRange(truth[row], classes)) return;
        const int64_t i = row * classes + truth[row];
        if (dy[row] != 0) dx[i] = -dy[row] / p[matched ? row : i];
      });
}

struct CrossEntropyGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.");
  Labels labels{*this, false};
  InputSlot dloss = Input("Y@GRAD", "The gradient of Y.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dlabel = Output("Label@GRAD", "The gradient of soft labels.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dloss, ctx.TypeOf(x), labels.LossDims(ctx, ctx.TypeOf(x), ctx.DimsOf(x)));
    LODFLOW_CHECK(labels.soft || !ctx.Wants(dlabel), "hard labels have no gradient");
    ctx.ShareShape(x, din);
    ctx.ShareShape(labels.slot, dlabel);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const T* p = ctx.Read<T>(x);
    if (!labels.soft) return HardGradient(ctx, labels, p, false, dloss, din);
    const T* weights = ctx.Read<T>(labels.slot);
    const T* dy = ctx.Read<T>(dloss);
    T* dx = ctx.Write<T>(din);
    T* dw = ctx.Write<T>(dlabel);
    ForEachAlong(
        ctx.device(), {1, ctx.Input<Tensor>(dloss).numel(), ctx.DimsOf(x).back()},
        LODFLOW_LAMBDA(int64_t i, int64_t row) {
          if (dx != nullptr)
            dx[i] = weights[i] == 0 || dy[row] == 0 ? 0 : -dy[row] * weights[i] / p[i];
          if (dw != nullptr) dw[i] = MultiplyNoNan(dy[row], Surprise(p[i]));
        });
  }
};

struct CrossEntropyGrad2 : Operator {
  using Operator::Operator;
  InputSlot match = Input("MatchX", "From the forward operator.");
  Labels labels{*this, true};
  RecordedShape x{*this, true};
  InputSlot dloss = Input("Y@GRAD", "The gradient of Y.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    const DataType dtype = ctx.TypeOf(match);
    ctx.ExpectShape(dloss, dtype, labels.LossDims(ctx, dtype, x.dims(ctx)));
    ctx.ExpectSameShape(match, dloss);
    x.ShareWith(ctx, din, dtype);
  }

  template <class T>
  void Compute(Context& ctx) const {
    HardGradient(ctx, labels, ctx.Read<T>(match), true, dloss, din);
  }
};

// Fluid names this gradient operator irregularly.
void CrossEntropy2Gradient(GradientMaker& g) {
  g.Add({"cross_entropy_grad2",
         {{"MatchX", g.Output("MatchX")},
          {"Label", g.Input("Label")},
          {"XShape", g.Output("XShape")},
          {"Y@GRAD", g.OutputGradient("Y")}},
         {{"X@GRAD", g.InputGradient("X")}},
         g.attrs()});
}

LODFLOW_DIFFERENTIABLE(cross_entropy, CrossEntropy<false>, CrossEntropyGrad,
                       "-log X[Label], or -Σ Label × log X for soft labels.");
LODFLOW_OPERATOR(cross_entropy2, CrossEntropy<true>, CrossEntropy2Gradient,
                 "-log X[Label], with a gradient that does not need X.");
LODFLOW_KERNELS(cross_entropy2, CrossEntropy<true>, float, double);
LODFLOW_OPERATOR(cross_entropy_grad2, CrossEntropyGrad2, NotDifferentiable,
                 "The gradient of cross_entropy2.");
LODFLOW_KERNELS(cross_entropy_grad2, CrossEntropyGrad2, float, double);

struct LabelSmooth : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Soft labels, with the classes on the last axis.");
  InputSlot prior = Input("PriorDist", "A constant weight for each class; else equal.", kOptional);
  OutputSlot out = Output("Out", "The result, with X's shape and LoD.");
  double epsilon = Attr("epsilon", 0.0, "ε.");

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(ctx.DimsOf(x).rank() > 1);
  }

  void InferShape(Context& ctx) const override {
    ctx.ShareShape(x, out);
    if (!ctx.Has(prior)) return;
    const int64_t classes = ctx.DimsOf(x).back();
    ctx.ExpectShape(prior, ctx.TypeOf(x),
                    ctx.DimsOf(prior).rank() == 2 ? Dims{1, classes} : Dims{classes});
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit classes = ctx.DimsOf(x).Around(ctx.DimsOf(x).Axis(-1));
    const T eps = epsilon;
    const T even = T(1) / classes.count;
    const T* in = ctx.Read<T>(x);
    const T* weights = ctx.ReadIfAny<T>(prior);
    T* y = ctx.Write<T>(out);
    ForEachAlong(
        ctx.device(), classes, LODFLOW_LAMBDA(int64_t i, int64_t j) {
          y[i] = (1 - eps) * in[i] + eps * (weights != nullptr ? weights[j] : even);
        });
  }
};

struct LabelSmoothGrad : Operator {
  using Operator::Operator;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);
  double epsilon = Attr("epsilon", 0.0, "ε.");

  void InferShape(Context& ctx) const override { ctx.ShareShape(dout, din); }

  template <class T>
  void Compute(Context& ctx) const {
    const T kept = 1 - epsilon;
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.Write<T>(din);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(dout).numel(),
        LODFLOW_LAMBDA(int64_t i) { dx[i] = kept * dy[i]; });
  }
};

LODFLOW_DIFFERENTIABLE(label_smooth, LabelSmooth, LabelSmoothGrad, "(1 - ε) × X + ε × PriorDist.");

}  // namespace
}  // namespace lodflow
