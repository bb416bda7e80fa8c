#include "framework/registry.h"
#include "operators/common/simd_kernel.h"
#include "operators/nn/softmax.h"
#include "platform/cpu/softmax.h"

namespace lodflow {
namespace {

template <class T>
struct Targets {
  const int64_t* classes;  // Null if they are soft.
  const T* weights;
  int64_t ignored;
};

struct SoftmaxLossBase : Operator {
  SoftmaxLossBase(const OpDesc* desc, std::string_view slot, std::string_view doc)
      : Operator(desc), scores(Input(slot, doc)) {}
  InputSlot scores;
  InputSlot label =
      Input("Label", "int64 classes, of size 1 on `axis`; or a weight for each class.");
  bool soft = Attr("soft_label", false, "Whether Label holds weights.");
  int64_t ignore_index = Attr("ignore_index", int64_t{-100}, "A class whose loss is 0.");
  int axis = Attr("axis", -1, "The axis of the classes.");
  bool use_softmax = Attr("use_softmax", true, "Must be true.");

  // Checks Label, and returns the shape of the loss.
  Dims LossDims(Context& ctx) const {
    LODFLOW_CHECK(use_softmax, "use_softmax false is not supported");
    const Dims& dims = ctx.DimsOf(scores);
    const Dims loss = dims.With(dims.Axis(axis), 1);
    if (dims.Axis(axis) != 0 || soft) ctx.ExpectAligned(label, scores);
    ctx.ExpectShape(label, soft ? ctx.TypeOf(scores) : DataType::kInt64, soft ? dims : loss);
    return loss;
  }

  AxisSplit Lines(Context& ctx) const {
    return ctx.DimsOf(scores).Around(ctx.DimsOf(scores).Axis(axis));
  }

  template <class T>
  Targets<T> ReadLabels(Context& ctx) const {
    return {soft ? nullptr : ctx.Read<int64_t>(label), soft ? ctx.Read<T>(label) : nullptr,
            ignore_index};
  }
};

struct SoftmaxLoss : SoftmaxLossBase {
  explicit SoftmaxLoss(const OpDesc* desc) : SoftmaxLossBase(desc, "Logits", "Scores.") {}
  OutputSlot softmax = Output("Softmax", "Their softmax.", kOptional);
  OutputSlot loss = Output("Loss", "-log Softmax[Label] for each row, with the LoD of Logits.");

  Independence Independent(Context& ctx) const override {
    return RowWise({scores, label}).If(ctx.DimsOf(scores).Axis(axis) != 0);
  }

  void InferShape(Context& ctx) const override {
    ctx.ShareShape(scores, softmax);
    ctx.ShareShape(scores, loss, LossDims(ctx));
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = Lines(ctx);
    const Targets<T> labels = ReadLabels<T>(ctx);
    const T* x = ctx.Read<T>(scores);
    Tensor probabilities(kTypeOf<T>, ctx.DimsOf(scores));
    T* y = reinterpret_cast<T*>(probabilities.Allocate(ctx.device().allocator()));
    ctx.Share(probabilities, softmax);
    T* losses = ctx.Write<T>(loss);
    const FaultReporter faults = ctx.Faults("label {0} is outside the {1} classes");
    if constexpr (kHasSimd<T>) {
      for (int64_t row = 0; !soft && row < lines.outer * lines.inner; ++row) {
        if (labels.classes[row] != labels.ignored) faults.InRange(labels.classes[row], lines.count);
      }
      const simd::Labels given = {labels.classes, labels.weights, labels.ignored};
      return simd::SoftmaxLoss(ctx.device().threads, lines, x, given, y, losses);
    }
    ForEachRow(
        ctx.device(), lines.outer * lines.inner, lines.count * 4,
        LODFLOW_LAMBDA(int64_t row, Team team) {
          const Line line(lines, row, team);
          const Normalizer<T> normalizer = Softmax(line, x, y);
          T total = 0;
          if (labels.classes == nullptr) {
            total = line.Sum<T>([&](int64_t i) {
              return labels.weights[i] == 0 ? T(0)
                                            : labels.weights[i] * normalizer.NegativeLog(x[i]);
            });
          } else if (const int64_t c = labels.classes[row];
                     c != labels.ignored && faults.InRange(c, line.count)) {
            total = normalizer.NegativeLog(x[line[c]]);
          }
          if (team.lane == 0) losses[row] = total;
        });
  }
};

// With weights w (a hard label is one-hot): dx = dloss (y Σw - w) + y (dy - Σ dy y)
struct SoftmaxLossGrad : SoftmaxLossBase {
  explicit SoftmaxLossGrad(const OpDesc* desc)
      : SoftmaxLossBase(desc, "Softmax", "From the forward operator.") {}
  InputSlot dloss = Input("Loss@GRAD", "The gradient of Loss.");
  InputSlot dsoftmax = Input("Softmax@GRAD", "The gradient of Softmax.", kOptional | kUnsetIsZero);
  OutputSlot dlogits = Output("Logits@GRAD", "The gradient of Logits.", kOptional);
  OutputSlot dlabel = Output("Label@GRAD", "The gradient of soft labels.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dloss, ctx.TypeOf(scores), LossDims(ctx));
    if (ctx.Has(dsoftmax)) ctx.ExpectSameShape(dsoftmax, scores);
    LODFLOW_CHECK(soft || !ctx.Wants(dlabel), "hard labels have no gradient");
    ctx.ShareShape(scores, dlogits);
    ctx.ShareShape(label, dlabel);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = Lines(ctx);
    const Targets<T> labels = ReadLabels<T>(ctx);
    const T* y = ctx.Read<T>(scores);
    const T* dl = ctx.Read<T>(dloss);
    const T* dy = ctx.Has(dsoftmax) ? ctx.Read<T>(dsoftmax) : nullptr;
    T* dx = ctx.Write<T>(dlogits);
    T* dw = ctx.Write<T>(dlabel);
    if constexpr (kHasSimd<T>) {
      if (dx != nullptr && dy == nullptr && dw == nullptr) {
        const simd::Labels given = {labels.classes, labels.weights, labels.ignored};
        return simd::SoftmaxLossGrad(ctx.device().threads, lines, y, given, dl, dx);
      }
    }
    ForEachRow(
        ctx.device(), lines.outer * lines.inner, lines.count * 2,
        LODFLOW_LAMBDA(int64_t row, Team team) {
          const Line line(lines, row, team);
          const bool hard = labels.classes != nullptr;
          const bool counts = !hard || labels.classes[row] != labels.ignored;
          const T scale = counts ? dl[row] : T(0);
          const int64_t hot = hard ? line[labels.classes[row]] : -1;
          const auto weight = [&](int64_t i) { return hard ? T(i == hot) : labels.weights[i]; };
          const T mass = hard ? T(1) : line.Sum<T>(weight);
          const T dot =
              dy != nullptr ? line.Sum<T>([&](int64_t i) { return Weighted(y[i], dy[i]); }) : T(0);
          line.ForEach([&](int64_t i) {
            const T through_softmax = dy != nullptr ? Weighted(y[i], dy[i] - dot) : T(0);
            if (dx != nullptr)
              dx[i] = MultiplyNoNan(scale, MultiplyNoNan(mass, y[i]) - weight(i)) + through_softmax;
            if (dw != nullptr)
              dw[i] = MultiplyNoNan(scale, -Log(Max(y[i], std::numeric_limits<T>::min())));
          });
        });
  }
};

LODFLOW_DIFFERENTIABLE(softmax_with_cross_entropy, SoftmaxLoss, SoftmaxLossGrad,
                       "Softmax and cross entropy in one step, which stays finite for any scores.");

}  // namespace
}  // namespace lodflow
