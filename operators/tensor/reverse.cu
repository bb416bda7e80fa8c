#include "framework/registry.h"
#include "operators/axes.h"
#include "operators/box_copy.h"

namespace lodflow {
namespace {

struct Reverse : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The result, with no LoD.");
  std::vector<int64_t> axes = RequiredAttr<std::vector<int64_t>>("axis", "The axes to reverse.");

  void InferShape(Context& ctx) const override {
    AxesOf(ctx.DimsOf(x), axes);
    ctx.ShareDim(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const Dims strides = StridesOf(dims);
    const AxisSet reversed = AxesOf(dims, axes);
    Box box;
    int64_t start = 0;
    for (int axis = 0; axis < dims.rank(); ++axis) {
      box.Add({dims[axis], reversed[axis] ? -strides[axis] : strides[axis], strides[axis]});
      if (reversed[axis]) start += (dims[axis] - 1) * strides[axis];
    }
    CopyBox(ctx.device(), box, ctx.Read<T>(x) + (box.count > 0 ? start : 0), ctx.Write<T>(out));
  }
};

void ReverseGradient(GradientMaker& g) {
  const std::string dx = g.InputGradient("X")[0];
  g.Add({"reverse", {{"X", g.OutputGradient("Out")}}, {{"Out", {dx}}}, g.attrs()});
  g.Add(CompleteGradientOp(dx, g.Input("X")[0], dx));  // For X's LoD.
}

LODFLOW_OPERATOR(reverse, Reverse, ReverseGradient, "Reverses the order along some axes.");
LODFLOW_KERNELS(reverse, Reverse, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
