// Gradient descent, plain and with momentum.
#include "operators/optimizer/optimizer.h"

namespace lodflow {
namespace {

struct Sgd : OptimizerOperator {
  explicit Sgd(const OpDesc* desc) : OptimizerOperator(desc, true) {}

  template <class T>
  void Compute(Context& ctx) const {
    const Scalar<T> lr(ctx, learning_rate);
    const T* p = ctx.Read<T>(param.in);
    T* next_p = ctx.Write<T>(param.out);
    Update<T>(
        ctx, {param}, LODFLOW_LAMBDA(int64_t i, T g) { next_p[i] = p[i] - *lr * g; });
  }
};
LODFLOW_OPERATOR(sgd, Sgd, NotDifferentiable, "p -= lr × g.");
LODFLOW_KERNELS(sgd, Sgd, float, double);

struct Momentum : OptimizerOperator {
  explicit Momentum(const OpDesc* desc) : OptimizerOperator(desc, false) {}
  State velocity = MakeState("Velocity", "v, which starts at 0.");
  double momentum = RequiredAttr<double>("mu", "The share of v that is kept.");
  bool use_nesterov = Attr("use_nesterov", false, "If true, p -= lr × (g + mu × v).");
  bool l2 = Choice("regularization_method", {"", "l2_decay"}, "Whether weights decay.") == 1;
  double coefficient =
      Attr("regularization_coeff", 0.0, "With l2_decay, this times p is added to g.");
  double rescale_grad = Attr("rescale_grad", 1.0, "What g is multiplied by first.");

  void InferShape(Context& ctx) const override {
    OptimizerOperator::InferShape(ctx);
    InferState(ctx, velocity);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Scalar<T> lr(ctx, learning_rate);
    const auto mu = static_cast<T>(momentum);
    const auto decay = static_cast<T>(l2 ? coefficient : 0);
    const auto rescale = static_cast<T>(rescale_grad);
    const bool nesterov = use_nesterov;
    const T* p = ctx.Read<T>(param.in);
    const T* v = ctx.Read<T>(velocity.in);
    T* next_p = ctx.Write<T>(param.out);
    T* next_v = ctx.Write<T>(velocity.out);
    Update<T>(
        ctx, {param, velocity}, LODFLOW_LAMBDA(int64_t i, T gradient) {
          const T g = rescale * gradient + decay * p[i];
          const T speed = mu * v[i] + g;
          next_v[i] = speed;
          next_p[i] = p[i] - *lr * (nesterov ? g + mu * speed : speed);
        });
  }
};
LODFLOW_OPERATOR(momentum, Momentum, NotDifferentiable, "v = mu × v + g; p -= lr × v.");
LODFLOW_KERNELS(momentum, Momentum, float, double);

}  // namespace
}  // namespace lodflow
