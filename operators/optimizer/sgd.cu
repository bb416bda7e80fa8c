// Gradient descent, plain and with momentum.
#include "operators/optimizer/optimizer.h"

namespace lodflow {
namespace {

struct Sgd : OptimizerOperator {
  using OptimizerOperator::OptimizerOperator;

  template <class T>
  void Compute(Context& ctx) const {
    const Scalar<T> lr(ctx, learning_rate);
    const T* g = ctx.Read<T>(grad);
    const T* p = ctx.Read<T>(param.in);
    T* next_p = ctx.Write<T>(param.out);
    Update(
        ctx, param, LODFLOW_LAMBDA(int64_t i) { next_p[i] = p[i] - *lr * g[i]; });
  }
};
LODFLOW_OPERATOR(sgd, Sgd, NotDifferentiable, "p -= lr × g.");
LODFLOW_KERNELS(sgd, Sgd, float, double);

struct Momentum : OptimizerOperator {
  using OptimizerOperator::OptimizerOperator;
  State velocity = MakeState("Velocity", "v, which starts at 0.");
  double momentum = RequiredAttr<double>("mu", "The share of v that is kept.");
  bool use_nesterov = Attr("use_nesterov", false, "If true, p -= lr × (g + mu × v).");
  bool l2 = Choice("regularization_method", {"", "l2_decay"}, "Whether weights decay.") == 1;
  double coefficient =
      Attr("regularization_coeff", 0.0, "With l2_decay, this times p is added to g.");

  void InferShape(Context& ctx) const override {
    OptimizerOperator::InferShape(ctx);
    InferState(ctx, velocity);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Scalar<T> lr(ctx, learning_rate);
    const auto mu = static_cast<T>(momentum);
    const auto decay = static_cast<T>(l2 ? coefficient : 0);
    const bool nesterov = use_nesterov;
    const T* gradient = ctx.Read<T>(grad);
    const T* p = ctx.Read<T>(param.in);
    const T* v = ctx.Read<T>(velocity.in);
    T* next_p = ctx.Write<T>(param.out);
    T* next_v = ctx.Write<T>(velocity.out);
    Update(
        ctx, param, LODFLOW_LAMBDA(int64_t i) {
          const T g = gradient[i] + decay * p[i];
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
