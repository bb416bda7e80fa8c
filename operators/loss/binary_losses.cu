// Losses for yes-or-no labels, one for each element.
#include "framework/registry.h"
#include "operators/math/formula.h"

namespace lodflow {
namespace {

struct LogLoss {
  static constexpr const char* kSlots[] = {"Predicted", "Labels", "Loss"};
  static constexpr const char* kDoc = "The probabilities p.";
  static constexpr bool normalize = false;

  explicit LogLoss(Operator& op) : epsilon(op.RequiredAttr<double>("epsilon", "ε.")) {}
  LODFLOW_FORMULA IfCounted(T /*y*/, T value) const { return value; }
  LODFLOW_FORMULA Loss(T p, T y) const {
    return MultiplyNoNan(y - T(1), Log(T(1) - p + T(epsilon))) -
           MultiplyNoNan(y, Log(p + T(epsilon)));
  }
  LODFLOW_FORMULA Dx(T p, T y) const {
    return MultiplyNoNan(T(1) - y, T(1) / (T(1) - p + T(epsilon))) -
           MultiplyNoNan(y, T(1) / (p + T(epsilon)));
  }
  LODFLOW_FORMULA Dy(T p) const { return Log(T(1) - p + T(epsilon)) - Log(p + T(epsilon)); }
  double epsilon;
};

struct SigmoidLoss {
  static constexpr const char* kSlots[] = {"X", "Label", "Out"};
  static constexpr const char* kDoc = "The scores x, whose sigmoid is the probability.";

  explicit SigmoidLoss(Operator& op)
      : ignored(op.Attr("ignore_index", -100, "A label whose loss is 0.")),
        normalize(op.Attr("normalize", false, "Whether to divide by the number of other labels.")) {
  }
  LODFLOW_FORMULA IfCounted(T y, T value) const {
    return Select(Abs(y - T(ignored)) < T(1e-5), T(0), value);
  }
  LODFLOW_FORMULA Loss(T x, T y) const {
    return MultiplyNoNan(T(1) - y, Max(x, T(0))) - MultiplyNoNan(y, Min(x, T(0))) +
           Log1p(Exp(-Abs(x)));
  }
  LODFLOW_FORMULA Dx(T x, T y) const { return Sigmoid(x) - y; }
  LODFLOW_FORMULA Dy(T x) const { return -x; }
  int ignored;
  bool normalize;
};

enum class Result { kCounted, kLoss, kDx, kDy };

// Its inputs are x, the label, the number of labels that count, and the gradient of the loss.
template <class Formula, Result kResult>
struct Function {
  Formula formula;

  LODFLOW_FORMULA operator()(const T* in) const {
    if (kResult == Result::kCounted) return formula.IfCounted(in[1], T(1));
    const T value = kResult == Result::kLoss ? formula.Loss(in[0], in[1])
                    : kResult == Result::kDx ? MultiplyNoNan(in[3], formula.Dx(in[0], in[1]))
                                             : MultiplyNoNan(in[3], formula.Dy(in[0]));
    return formula.IfCounted(in[1], formula.normalize ? value / Max(in[2], T(1)) : value);
  }
};

// A label that was computed may be outside by its rounding. One that is NaN shows in the loss.
template <class T, class Formula>
void CheckLabels(Context& ctx, Formula formula, InputSlot label) {
  const T* labels = ctx.Read<T>(label);
  const FaultReporter faults = ctx.Faults("element {0} of the labels is not from 0 to 1");
  ForEachStrip(
      ctx.device(), 1, ctx.Input<Tensor>(label).numel(), 1,
      LODFLOW_LAMBDA(int64_t, int64_t first, int width) {
        for (int64_t i = first; i < first + width; ++i) {
          const bool outside = Abs(labels[i] - T(0.5)) > T(0.5 + 1e-4);
          if (outside && formula.IfCounted(labels[i], T(1)) != 0) faults.Raise(i, 0);
        }
      });
}

template <class Formula>
struct LossBase : Operator {
  using Operator::Operator;
  InputSlot x = Input(Formula::kSlots[0], Formula::kDoc);
  InputSlot label = Input(Formula::kSlots[1], "The labels y, from 0 to 1, in the same shape.");
  Formula formula{*this};
  Map<Function<Formula, Result::kCounted>, 4> counted{{formula}};

  template <class T>
  std::array<Operand<T>, 4> Operands(Context& ctx, const T* dloss) const {
    std::array<Operand<T>, 4> operands = {
        {{ctx.Read<T>(x), {}}, {ctx.Read<T>(label), {}}, {nullptr, {}}, {dloss, {}}}};
    if (!formula.normalize) return operands;
    const int64_t count = ctx.Input<Tensor>(x).numel();
    T* ones = ctx.Scratch<T>(count + 1);
    counted.Run(ctx.device(), operands, ones, count);
    ctx.device().SumAxis(kTypeOf<T>, ones, {1, count, 1}, 1, ones + count);
    operands[2] = {ones + count, {{1}, {count}}};
    return operands;
  }
};

template <class Formula>
struct Loss : LossBase<Formula> {
  using LossBase<Formula>::LossBase, LossBase<Formula>::x;
  OutputSlot loss = this->Output(Formula::kSlots[2], "The losses, with the first input's LoD.");
  Map<Function<Formula, Result::kLoss>, 4> map{{this->formula}};

  Independence Independent(Context& /*ctx*/) const override {
    return RowWise({x, this->label}).If(!this->formula.normalize);
  }

  void InferShape(Context& ctx) const override {
    ctx.ExpectAligned(this->label, x);
    ctx.ExpectSameShape(this->label, x);
    ctx.ShareShape(x, loss);
  }

  template <class T>
  void Compute(Context& ctx) const {
    if (!ctx.RunsFluids()) CheckLabels<T>(ctx, this->formula, this->label);
    map.Run(ctx.device(), this->template Operands<T>(ctx, nullptr), ctx.Write<T>(loss),
            ctx.Input<Tensor>(x).numel());
  }
};

template <class Formula>
struct LossGrad : LossBase<Formula> {
  using LossBase<Formula>::LossBase, LossBase<Formula>::x, LossBase<Formula>::label;
  InputSlot dloss = this->Input(GradientName(Formula::kSlots[2]), "The gradient of the losses.");
  OutputSlot dx =
      this->Output(GradientName(Formula::kSlots[0]), "The gradient of the first input.", kOptional);
  OutputSlot dlabel =
      this->Output(GradientName(Formula::kSlots[1]), "The gradient of the labels.", kOptional);
  Map<Function<Formula, Result::kDx>, 4> of_x{{this->formula}};
  Map<Function<Formula, Result::kDy>, 4> of_label{{this->formula}};

  void InferShape(Context& ctx) const override {
    ctx.ExpectSameShape(label, x);
    ctx.ExpectSameShape(dloss, x);
    ctx.ShareShape(x, dx);
    ctx.ShareShape(label, dlabel);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const auto operands = this->Operands(ctx, ctx.Read<T>(dloss));
    const int64_t count = ctx.Input<Tensor>(x).numel();
    if (ctx.Wants(dx)) of_x.Run(ctx.device(), operands, ctx.Write<T>(dx), count);
    if (ctx.Wants(dlabel)) of_label.Run(ctx.device(), operands, ctx.Write<T>(dlabel), count);
  }
};

LODFLOW_DIFFERENTIABLE(log_loss, Loss<LogLoss>, LossGrad<LogLoss>,
                       "-y log(p + ε) - (1 - y) log(1 - p + ε).");

LODFLOW_DIFFERENTIABLE(sigmoid_cross_entropy_with_logits, Loss<SigmoidLoss>, LossGrad<SigmoidLoss>,
                       "The log loss of sigmoid(x), which stays finite for any scores.");

}  // namespace
}  // namespace lodflow
