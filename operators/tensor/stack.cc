#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/common/joining.h"
#include "operators/common/kept_lod.h"
#include "operators/common/paddle2.h"
#include "operators/common/paired_rows.h"

namespace lodflow {
namespace {

// Each of the two operators does the work of the other's gradient. A gradient takes its LoD from
// the forward input X if it gets that, which Fluid's do not.

template <bool kGradient>
struct Stack : Operator {
  using Operator::Operator;
  InputSlot parts = Input(kGradient ? "Y@GRAD" : "X", "Tensors of one shape.", kList);
  InputSlot x = kGradient ? Input("X", "The forward input.", kOptional | kShapeOnly) : InputSlot();
  OutputSlot whole = kGradient ? Output("X@GRAD", "The gradient of X.", kOptional)
                               : Output("Y", "It keeps the first LoD, unless `axis` is 0.");
  int axis = Attr("axis", 0, "The position of the new axis.");
  MaybeScalar scalar = kGradient ? MaybeScalar() : MaybeScalar(*this, "X");

  Independence Independent(Context& ctx) const override {
    return RowWise({parts}).If(!kGradient && axis != 0 && axis != -ctx.DimsOf(parts[0]).rank() - 1);
  }

  void InferShape(Context& ctx) const override {
    ExpectAllAligned(ctx, {parts});
    for (int i = 1; i < parts.size; ++i) ctx.ExpectSameShape(parts[i], parts[0]);
    const Dims dims = WithNewAxis(scalar.AxesOf(ctx.DimsOf(parts[0])), axis, parts.size);
    if (ctx.Has(x)) {
      ctx.ExpectType(parts[0], ctx.TypeOf(x));
      LODFLOW_CHECK(MayEqual(dims.Product(), ctx.DimsOf(x).Product()),
                    "the gradients do not add up to X's shape");
      return ctx.ShareShape(x, whole);
    }
    ctx.SetShape(whole, ctx.TypeOf(parts[0]), dims);
    if (dims.Axis(axis) != 0) ctx.ShareLoD(parts[0], whole);
  }

  void Compute(Context& ctx) const {
    Tensor& result = *ctx.Output<Tensor>(whole);
    JoinParts(ctx.device(), ctx.MultiInput<Tensor>(parts),
              result.dims().Product(0, result.dims().Axis(axis)), result);
  }
};

template <bool kGradient>
struct Unstack : Operator {
  explicit Unstack(const OpDesc* desc, const char* name = "Y")
      : Operator(desc), result(name), lod(desc) {}
  const char* result;
  KeptLoD lod;
  InputSlot whole = Input(kGradient ? "Y@GRAD" : "X", "A tensor with an index for each result.");
  InputSlot x =
      kGradient ? Input("X", "The forward inputs.", kList | kOptional | kShapeOnly) : InputSlot();
  OutputSlot parts = kGradient ? Output("X@GRAD", "The gradients of X.", kList | kOptional)
                               : Output(result, "The parts. They keep the LoD, unless `axis` is 0.",
                                        kList | kOptional);
  int axis = Attr("axis", 0, "The axis to take apart.");

  Independence Independent(Context& ctx) const override {
    return RowWise({whole}).If(!kGradient && ctx.DimsOf(whole).Axis(axis) != 0);
  }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(whole);
    const int at = dims.Axis(axis);
    LODFLOW_CHECK(MayEqual(dims[at], parts.size),
                  "axis {} has the size {}, but there are {} outputs", axis, dims[at], parts.size);
    for (int i = 0; i < x.size; ++i)
      ctx.ExpectShape(x[i], ctx.TypeOf(whole), WithoutAxis(dims, at));
    if (x.size > 0) return ctx.ShareShapes(x, parts);
    for (int i = 0; i < parts.size; ++i) {
      ctx.SetShape(parts[i], ctx.TypeOf(whole), WithoutAxis(dims, at));
      if (at == 0) continue;
      kGradient ? ctx.ShareLoD(whole, parts[i]) : lod.Share(ctx, whole, parts[i]);
    }
  }

  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(whole);
    const Tensor part(ctx.TypeOf(whole), WithoutAxis(dims, dims.Axis(axis)));
    SplitParts(ctx.device(), ctx.Input<Tensor>(whole), dims.Product(0, dims.Axis(axis)),
               PooledVector<const Tensor*>(parts.size, &part), ctx.MultiOutput<Tensor>(parts));
  }
};

LODFLOW_OPERATOR(stack, Stack<false>, PlainGradient, "Joins tensors along a new axis.");
LODFLOW_GRADIENT(stack, Unstack<true>);
LODFLOW_OPERATOR(unstack, Unstack<false>, PlainGradient, "The tensors at each index of an axis.");
LODFLOW_GRADIENT(unstack, Stack<true>);

struct Unbind : Unstack<false> {
  explicit Unbind(const OpDesc* desc) : Unstack(desc, "Out") {}
};

void UnbindGradient(GradientMaker& g) {
  g.Add({"unstack_grad",
         {{"Y@GRAD", g.OutputGradient("Out")}, {"X", g.Input("X")}},
         {{"X@GRAD", g.InputGradient("X")}},
         g.attrs()});
}
LODFLOW_OPERATOR(unbind, Unbind, UnbindGradient, "The same as unstack.");

}  // namespace
}  // namespace lodflow
