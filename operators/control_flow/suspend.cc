// The point at which a split program pauses; see compiler/training/split.h. The Execution stands in
// for this operator's work: it hands out X, and later fills in Cotangent.
#include "operators/common/internal.h"

namespace lodflow {
namespace {

struct Suspend : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The results of the forward part.", kList | kMayBeScalar);
  OutputSlot cotangent = Output("Cotangent", "The loss's gradient for each.", kList | kOptional);
  OutputSlot loss = Output("Loss", "What the caller computes from them.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ShareShapes(x, cotangent);
    ctx.SetShape(loss, DataType::kFloat32, {1});
  }
};

// The caller may leave a cotangent out. The gradient then stays unset, which counts as zero.
struct Cotangent : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "From the caller.", kMayBeUnset | kMayBeScalar);
  OutputSlot out = Output("Out", "The same, if there is one.", kUpdated);

  void InferShape(Context& ctx) const override {
    if (ctx.Has(x) && ctx.Wants(out)) *ctx.Find(out) = *ctx.Find(x);
  }
};

void SuspendGradient(GradientMaker& g) {
  const Names gradients = g.InputGradient("X");
  for (size_t i = 0; i < gradients.size(); ++i)
    g.Add({"@cotangent", {{"X", {g.Output("Cotangent")[i]}}}, {{"Out", {gradients[i]}}}});
}

LODFLOW_INTERNAL_OPERATOR(suspend, Suspend, SuspendGradient, "Pauses a run for its caller.");
LODFLOW_INTERNAL_OPERATOR(cotangent, Cotangent, NotDifferentiable, "Starts the backward part.");

}  // namespace
}  // namespace lodflow
