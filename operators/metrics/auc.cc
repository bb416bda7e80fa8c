// Predictions fall into num_thresholds + 1 buckets. StatPos and StatNeg count the positive and the
// negative examples in each, in one of three layouts:
//
//   slide_steps 0        the counts of all batches so far
//   slide_steps s        a ring of the last s batches' counts, their sum, and the number of batches
//   the same, older      the last s batches' counts, oldest first
#include <algorithm>

#include "framework/registry.h"

namespace lodflow {
namespace {

using Counts = PooledVector<int64_t>;

// The chance that a positive example is in a higher bucket than a negative one; a tie counts half.
double Area(const Counts& positive, const Counts& negative) {
  double area = 0;
  double positives = 0;
  double negatives = 0;
  for (size_t i = 0; i < positive.size(); ++i) {
    const auto here = static_cast<double>(positive[i]);
    area += here * (negatives + static_cast<double>(negative[i]) / 2);
    positives += here;
    negatives += static_cast<double>(negative[i]);
  }
  return positives > 0 && negatives > 0 ? area / positives / negatives : 0;
}

struct Auc : Operator {
  using Operator::Operator;
  InputSlot predict = Input("Predict", "[rows, 1 or 2]. The last column is the chance of a yes.");
  InputSlot label = Input("Label", "int64 [rows, 1]: 0 for no, 1 for yes. Below 0 is skipped.");
  InputSlot positive = Input("StatPos", "int64 counts of the yes examples, which start at 0.");
  InputSlot negative = Input("StatNeg", "The same for the no examples.");
  OutputSlot auc = Output("AUC", "A float64 scalar; 0 until both kinds have been seen.", kOptional);
  OutputSlot positive_out = StateOutput("StatPosOut", "The next value of StatPos.", positive);
  OutputSlot negative_out = StateOutput("StatNegOut", "The next value of StatNeg.", negative);
  int thresholds = Attr("num_thresholds", 8191, "The steps into which [0, 1] is cut.");
  int steps = Attr("slide_steps", 1, "How many of the latest batches count; 0 for all.");
  int64_t buckets = int64_t{thresholds} + 1;

  bool RunsOnHost() const override { return true; }

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(thresholds > 0 && steps >= 0,
                  "num_thresholds {} must be positive, and slide_steps {} not negative", thresholds,
                  steps);
    const Dims& dims = ctx.DimsOf(predict);
    LODFLOW_CHECK(MayEqual(dims, {kUnknown, 1}) || MayEqual(dims, {kUnknown, 2}),
                  "Predict has the shape {}, but must have one or two columns", dims);
    ctx.ExpectAligned(label, predict);
    ctx.ExpectShape(label, DataType::kInt64,
                    ctx.DimsOf(label).rank() == 1 ? Dims{dims[0]} : Dims{dims[0], 1});
    ctx.ExpectType(positive, DataType::kInt64);
    ctx.ExpectSameShape(negative, positive);
    const int64_t size = ctx.Input<Tensor>(positive).numel();
    const int64_t wanted = steps == 0 ? buckets : steps * buckets + buckets + 1;
    LODFLOW_CHECK(MayEqual(size, wanted) || (steps > 0 && size == steps * buckets),
                  "StatPos has {} counts, but these attributes need {}", size, wanted);
    ctx.SetShape(auc, DataType::kFloat64, {1});
    ctx.ShareDim(positive, positive_out);
    ctx.ShareDim(negative, negative_out);
  }

  // Adds a batch's counts to the state, and returns those of all the batches that count.
  Counts Advance(Context& ctx, InputSlot old_state, OutputSlot new_state, Counts counts) const {
    const int64_t size = ctx.Input<Tensor>(old_state).numel();
    int64_t* state = ctx.WriteOrScratch<int64_t>(new_state, size);
    std::copy_n(ctx.Read<int64_t>(old_state), size, state);
    const auto add = [&](const int64_t* more) {
      std::transform(counts.begin(), counts.end(), more, counts.begin(), std::plus<>());
    };
    if (steps == 0) {
      add(state);
      std::ranges::copy(counts, state);
      return counts;
    }
    const bool ring = size > steps * buckets;
    LODFLOW_CHECK(!ring || state[size - 1] >= 0, "{} ends in a negative number of batches",
                  ctx.Name(old_state));
    if (!ring) std::shift_left(state, state + size, buckets);
    const int64_t newest = ring ? state[size - 1]++ % steps : steps - 1;
    std::ranges::copy(counts, state + newest * buckets);
    for (int64_t step = 0; step < steps; ++step) {
      if (step != newest) add(state + step * buckets);
    }
    if (ring) std::ranges::copy(counts, state + steps * buckets);
    return counts;
  }

  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(predict);
    const int64_t* labels = ctx.Read<int64_t>(label);
    Counts yes(buckets);
    Counts no(buckets);
    VisitAmong<float, double>(ctx.TypeOf(predict), [&]<class T>(T) {
      const T* chances = ctx.Read<T>(predict);
      for (int64_t row = 0; row < dims[0]; ++row) {
        if (labels[row] < 0) continue;
        LODFLOW_CHECK(labels[row] <= 1 || ctx.RunsFluids(),
                      "row {} has the label {}, which is not 0 or 1", row, labels[row]);
        const T p = chances[(row + 1) * dims[1] - 1];
        LODFLOW_CHECK(p >= 0 && p <= 1, "row {} predicts {}, which is no probability", row, p);
        const int64_t bucket = std::min<int64_t>(p * thresholds, thresholds);
        ++(labels[row] > 0 ? yes : no)[bucket];
      }
    });
    yes = Advance(ctx, positive, positive_out, std::move(yes));
    no = Advance(ctx, negative, negative_out, std::move(no));
    if (ctx.Wants(auc)) *ctx.Write<double>(auc) = Area(yes, no);
  }
};

LODFLOW_OPERATOR(auc, Auc, NoGradient,
                 "The area under the ROC curve, over this batch and earlier ones. As in Fluid, the "
                 "attribute `curve` has no effect.");

}  // namespace
}  // namespace lodflow
