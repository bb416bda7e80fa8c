// What keeps a step that is not finite from changing the model. Optimizers write in place, so these
// run before the first of them. On a GPU they raise a fault, which costs no wait.
#include <limits>

#include "operators/common/internal.h"
#include "operators/optimizer/optimizer.h"

namespace lodflow {
namespace {

constexpr int64_t kChunk = kOnGpu ? 256 : 4096;

template <class T>
LODFLOW_DEVICE bool IsFinite(T value) {
  return Abs(value) <= std::numeric_limits<T>::max();
}

struct CheckUpdate : Operator {
  using Operator::Operator;
  InputSlot param = Input("Param", "The parameter, p.");
  InputSlot grad = Input("Grad", "Its gradient, g.", kSparse);
  InputSlot learning_rate = Input("LearningRate", "A scalar, lr.");
  InputSlot velocity = Input("Velocity", "With momentum, v.", kOptional);
  OutputSlot out = Output("Out", "lr, for the optimizer to read.");
  bool adaptive = Attr("adaptive", false, "Whether the step is lr × g / √(a sum of g²).");

  void InferShape(Context& ctx) const override {
    OptimizerOperator::ExpectGradient(ctx, grad, param);
    OptimizerOperator::ExpectFloatScalar(ctx, learning_rate);
    if (ctx.Has(velocity)) ctx.ExpectSameShape(velocity, param);
    ctx.ShareShape(learning_rate, out);
  }

  // A step below half the spacing of the largest numbers cannot overflow any p. So nearly always
  // one pass over g suffices, which the CPU vectorises.
  template <class T>
  void Compute(Context& ctx) const {
    ctx.Share(ctx.Input<Tensor>(learning_rate), out);
    const auto* rows =
        ctx.Find(grad)->Holds<SelectedRows>() ? &ctx.Input<SelectedRows>(grad) : nullptr;
    const Tensor& values = rows != nullptr ? rows->values : ctx.Input<Tensor>(grad);
    const int64_t* ids = rows != nullptr ? rows->ids.data<int64_t>() : nullptr;
    const int64_t count = values.numel();
    const int64_t width = values.dims().With(0, 1).Product();
    const T* g = values.data<T>();
    const T* p = ctx.Read<T>(param);
    const T* v = ctx.ReadIfAny<T>(velocity);
    const Scalar<T> lr(ctx, learning_rate);
    const bool squares = adaptive;
    const T harmless = std::sqrt(std::numeric_limits<T>::max()) / 2;
    const FaultReporter fault = ctx.Faults(
        "the update is not finite, so this step has changed nothing; look for a NaN or an infinity "
        "in the batch, or lower the learning rate");
    GroupedForEachRow(
        ctx.device(), (count + kChunk - 1) / kChunk, kChunk / 4,
        LODFLOW_LAMBDA(int64_t chunk, Team team) {
          const int64_t first = chunk * kChunk + team.lane;
          const int64_t end = Min(count, (chunk + 1) * kChunk);
          const T rate = Abs(*lr);
          const T bound = harmless / Max(rate, T(1));
          int large = !(rate < harmless) || (v != nullptr && ids != nullptr);
          for (int64_t i = first; i < end; i += Team::kSize) large |= !(Abs(g[i]) < bound);
          if (v != nullptr && ids == nullptr) {
            for (int64_t i = first; i < end; i += Team::kSize) large |= !(Abs(v[i]) < bound);
          }
          for (int64_t i = first; large != 0 && i < end; i += Team::kSize) {
            if (ids != nullptr && ids[i / width] < 0) continue;
            const int64_t at = ids != nullptr ? ids[i / width] * width + i % width : i;
            const T step =
                squares ? rate : rate * (v != nullptr ? Abs(g[i]) + Abs(v[at]) : Abs(g[i]));
            const T reach = step + (IsFinite(p[at]) ? Abs(p[at]) : T(0));
            if (!IsFinite(reach) || (squares && !IsFinite(g[i] * g[i]))) fault.Raise(0, 0);
          }
        });
  }
};
LODFLOW_INTERNAL_OPERATOR(check_update, CheckUpdate, NotDifferentiable,
                          "Fails if an optimizer's step, or the parameter after it, may overflow.");
LODFLOW_INTERNAL_KERNELS(check_update, CheckUpdate, float, double);

struct CheckState : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A parameter that an operator has written back.");
  OutputSlot out = Output("Out", "The same.");

  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out); }

  template <class T>
  void Compute(Context& ctx) const {
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    const FaultReporter fault = ctx.Faults(
        "its running statistics are not finite, so this step has changed nothing; look for a NaN "
        "or an infinity in the batch");
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(), LODFLOW_LAMBDA(int64_t i) {
          result[i] = in[i];
          if (!IsFinite(in[i])) fault.Raise(0, 0);
        });
  }
};
LODFLOW_INTERNAL_OPERATOR(check_state, CheckState, NotDifferentiable,
                          "Fails if a value is not finite.");
LODFLOW_INTERNAL_KERNELS(check_state, CheckState, float, double);

}  // namespace
}  // namespace lodflow
