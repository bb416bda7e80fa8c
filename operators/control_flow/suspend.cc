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

void SuspendGradient(GradientMaker& g) {
  const Names gradients = g.InputGradient("X");
  for (size_t i = 0; i < gradients.size(); ++i)
    g.Add(AssignOp(g.Output("Cotangent")[i], gradients[i]));
}

LODFLOW_INTERNAL_OPERATOR(suspend, Suspend, SuspendGradient, "Pauses a run for its caller.");

}  // namespace
}  // namespace lodflow
