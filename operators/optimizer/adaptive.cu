// Optimizers that scale each element's step by the history of its gradient.
#include "operators/optimizer/optimizer.h"

namespace lodflow {
namespace {

struct Adagrad : OptimizerOperator {
  explicit Adagrad(const OpDesc* desc) : OptimizerOperator(desc, true) {}
  State moment = MakeState("Moment", "m, which starts at 0.");
  double epsilon = Attr("epsilon", 1e-6, "ε.");

  void InferShape(Context& ctx) const override {
    OptimizerOperator::InferShape(ctx);
    InferState(ctx, moment);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Scalar<T> lr(ctx, learning_rate);
    const auto e = static_cast<T>(epsilon);
    const T* p = ctx.Read<T>(param.in);
    const T* m = ctx.Read<T>(moment.in);
    T* next_p = ctx.Write<T>(param.out);
    T* next_m = ctx.Write<T>(moment.out);
    Update<T>(
        ctx, {param, moment}, LODFLOW_LAMBDA(int64_t i, T g) {
          const T squares = m[i] + g * g;
          next_m[i] = squares;
          next_p[i] = p[i] - *lr * g / (Sqrt(squares) + e);
        });
  }
};
LODFLOW_OPERATOR(adagrad, Adagrad, NotDifferentiable, "m += g²; p -= lr × g / (√m + ε).");
LODFLOW_KERNELS(adagrad, Adagrad, float, double);

struct Adam : OptimizerOperator {
  explicit Adam(const OpDesc* desc) : OptimizerOperator(desc, IsLazy(desc)) {
    Attr("lazy_mode", false, "Whether rows that a sparse gradient lacks are left alone.");
  }
  static bool IsLazy(const OpDesc* desc) {
    return desc != nullptr && desc->FindAttr("lazy_mode") &&
           desc->FindAttr("lazy_mode")->As<bool>();
  }

  State moment1 = MakeState("Moment1", "m, which starts at 0.");
  State moment2 = MakeState("Moment2", "v, which starts at 0.");
  // Older programs advance the powers with operators of their own.
  State power1 = MakeState("Beta1Pow", "b1, a scalar that starts at beta1.", kOptional);
  State power2 = MakeState("Beta2Pow", "b2, a scalar that starts at beta2.", kOptional);
  double beta1 = Attr("beta1", 0.9, "The share of m that is kept.");
  double beta2 = Attr("beta2", 0.999, "The share of v that is kept.");
  double epsilon = Attr("epsilon", 1e-8, "ε.");
  double weight_decay =
      Attr("weight_decay", 0.0, "As in AdamW, p first loses lr times this share.");

  void InferShape(Context& ctx) const override {
    OptimizerOperator::InferShape(ctx);
    InferState(ctx, moment1);
    InferState(ctx, moment2);
    for (const State& power : {power1, power2}) {
      ExpectFloatScalar(ctx, power.in);
      ctx.ShareShape(power.in, power.out);
    }
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Scalar<T> lr(ctx, learning_rate);
    const Scalar<T> b1(ctx, power1.in);
    const Scalar<T> b2(ctx, power2.in);
    const auto keep1 = static_cast<T>(beta1);
    const auto keep2 = static_cast<T>(beta2);
    const auto decay = static_cast<T>(weight_decay);
    const auto e = static_cast<T>(epsilon);
    const T* p = ctx.Read<T>(param.in);
    const T* m = ctx.Read<T>(moment1.in);
    const T* v = ctx.Read<T>(moment2.in);
    T* next_p = ctx.Write<T>(param.out);
    T* next_m = ctx.Write<T>(moment1.out);
    T* next_v = ctx.Write<T>(moment2.out);
    Update<T>(
        ctx, {param, moment1, moment2}, LODFLOW_LAMBDA(int64_t i, T g) {
          const T mean = keep1 * m[i] + (1 - keep1) * g;
          const T square = keep2 * v[i] + (1 - keep2) * g * g;
          const T root = Sqrt(1 - *b2);
          next_m[i] = mean;
          next_v[i] = square;
          next_p[i] =
              p[i] * (1 - *lr * decay) - *lr * root / (1 - *b1) * mean / (Sqrt(square) + e * root);
        });
    AdvancePowers(ctx);
  }

  // A float32 or float64 scalar, to be multiplied. `next` may be null.
  struct Power {
    LODFLOW_DEVICE void Advance() const {
      if (next != nullptr) wide ? AdvanceAs<double>() : AdvanceAs<float>();
    }
    template <class T>
    LODFLOW_DEVICE void AdvanceAs() const {
      *static_cast<T*>(next) = *static_cast<const T*>(old) * static_cast<T>(beta);
    }

    const void* old;
    void* next;
    bool wide;
    double beta;
  };

  // After the update has read them.
  void AdvancePowers(Context& ctx) const {
    const Power first = PowerOf(ctx, power1, beta1);
    const Power second = PowerOf(ctx, power2, beta2);
    const Fault* fault = ctx.FaultWord();
    const auto advance = LODFLOW_LAMBDA(int64_t) {
      if (fault->raised != 0) return;
      first.Advance();
      second.Advance();
    };
    GroupedForEach(ctx.device(), 1, advance, /*wave=*/1);
  }

  static Power PowerOf(Context& ctx, State power, double beta) {
    return {ctx.ReadBytes(power.in), ctx.WriteBytes(power.out),
            ctx.TypeOf(power.in) == DataType::kFloat64, beta};
  }
};
LODFLOW_OPERATOR(adam, Adam, NotDifferentiable,
                 "m = beta1 × m + (1 - beta1) × g; v = beta2 × v + (1 - beta2) × g²; "
                 "p -= lr × m / (1 - b1) / (√(v / (1 - b2)) + ε).");
LODFLOW_KERNELS(adam, Adam, float, double);

}  // namespace
}  // namespace lodflow
