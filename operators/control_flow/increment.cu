#include "framework/registry.h"
#include "operators/common/constants.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct Increment : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "One element.");
  OutputSlot out = Output("Out", "X + step; usually the same variable.");
  double step = Attr("step", 1.0, "The amount, which is converted to X's type.");

  void InferShape(Context& ctx) const override {
    ctx.ExpectScalar(x);
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const T* old = ctx.Read<T>(x);
    T* next = ctx.Write<T>(out);
    const T amount = ConstantAs<T>(step);
    ForEach(
        ctx.device(), 1, LODFLOW_LAMBDA(int64_t) { *next = *old + amount; });
  }
};

LODFLOW_OPERATOR(increment, Increment, IdentityGradient, "Advances a counter.");
LODFLOW_KERNELS(increment, Increment, LODFLOW_NUMBER_TYPES);

}  // namespace
}  // namespace lodflow
