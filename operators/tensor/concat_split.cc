#include "framework/registry.h"
#include "operators/joining.h"

namespace lodflow {
namespace {

struct ConcatBase : Operator {
  ConcatBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), x(Input("X", "Tensors that differ only on `axis`.", kList | flags)) {}
  InputSlot x;
  int axis = Attr("axis", 0, "The axis on which they are joined.");

  int Axis(Context& ctx) const { return ctx.DimsOf(x[0]).Axis(axis); }
  int64_t RowsBeforeAxis(Context& ctx) const { return ctx.DimsOf(x[0]).Product(0, Axis(ctx)); }

  Dims OutDims(Context& ctx) const {
    Dims dims = ctx.DimsOf(x[0]);
    for (int k = 1; k < x.size; ++k) {
      ctx.ExpectType(x[k], ctx.TypeOf(x[0]));
      dims = JoinedDims(dims, ctx.DimsOf(x[k]), Axis(ctx));
    }
    return dims;
  }
};

struct Concat : ConcatBase {
  explicit Concat(const OpDesc* desc) : ConcatBase(desc, 0) {}
  OutputSlot out = Output("Out", "On axis 0 it has the sequences of all inputs; else X[0]'s LoD.");

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(x[0]), OutDims(ctx));
    if (Axis(ctx) != 0) return ctx.ShareLoD(x[0], out);
    const int levels = ctx.Input<LoDTensor>(x[0]).NumLevels();
    LoDBuilder lod(levels);
    for (const LoDTensor* input : ctx.MultiInput<LoDTensor>(x)) {
      if (levels == 0 || input->NumLevels() != levels) return;
      lod.AddElements(input->lod(), 0, {0, input->NumElements()});
    }
    ctx.SetLoD(out, lod.Build());
  }

  void Compute(Context& ctx) const {
    JoinParts(ctx.device(), ctx.MultiInput<Tensor>(x), RowsBeforeAxis(ctx),
              *ctx.Output<Tensor>(out));
  }
};

struct ConcatGrad : ConcatBase {
  explicit ConcatGrad(const OpDesc* desc) : ConcatBase(desc, kShapeOnly) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradients of X.", kList | kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x[0]), OutDims(ctx));
    ctx.ShareShapes(x, dx);
  }

  void Compute(Context& ctx) const {
    SplitParts(ctx.device(), ctx.Input<Tensor>(dout), RowsBeforeAxis(ctx),
               ctx.MultiInput<Tensor>(x), ctx.MultiOutput<Tensor>(dx));
  }
};

struct Split : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The parts. They keep X's LoD unless `axis` is 0.", kList);
  int axis = Attr("axis", 0, "The axis to cut.");
  int num = Attr("num", 0, "The number of equal parts.");
  std::vector<int64_t> sections =
      Attr("sections", std::vector<int64_t>(), "Or the size of each part; one may be -1.");

  int64_t SizeOfPart(int part, int64_t whole) const {
    if (num > 0) {
      LODFLOW_CHECK(whole == kUnknown || whole % num == 0, "cannot cut {} into {} equal parts",
                    whole, num);
      return whole == kUnknown ? kUnknown : whole / num;
    }
    if (sections[part] != kUnknown || whole == kUnknown) return sections[part];
    int64_t rest = whole - 1;
    for (const int64_t size : sections) rest -= size;
    return rest;
  }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    const int at = dims.Axis(axis);
    LODFLOW_CHECK(out.size == (num > 0 ? num : std::ssize(sections)),
                  "there are {} outputs, but num is {} and sections is [{}]", out.size, num,
                  Join(sections));
    int64_t total = 0;
    for (int k = 0; k < out.size; ++k) {
      LODFLOW_CHECK(ctx.Wants(out[k]), "every part must be named");
      const int64_t size = SizeOfPart(k, dims[at]);
      total = size >= 0 && total >= 0 ? total + size : kUnknown;
      LODFLOW_CHECK(dims[at] == kUnknown || (total >= 0 && total <= dims[at] &&
                                             (k + 1 < out.size || total == dims[at])),
                    "the sections [{}] do not add up to {}", Join(sections), dims[at]);
      ctx.SetShape(out[k], ctx.TypeOf(x), dims.With(at, size));
      if (at != 0) ctx.ShareLoD(x, out[k]);
    }
  }

  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const auto parts = ctx.MultiOutput<Tensor>(out);
    SplitParts(ctx.device(), ctx.Input<Tensor>(x), dims.Product(0, dims.Axis(axis)), parts, parts);
  }
};

void SplitGradient(GradientMaker& g) {
  const std::string dx = g.InputGradient("X")[0];
  g.Add({"concat", {{"X", g.OutputGradient("Out")}}, {{"Out", {dx}}}, g.attrs()});
  g.Add(CompleteGradientOp(dx, g.Input("X")[0], dx));  // For X's LoD.
}

LODFLOW_OPERATOR(concat, Concat, PlainGradient, "Joins tensors along an axis.");
LODFLOW_OPERATOR(concat_grad, ConcatGrad, NotDifferentiable, "The gradient of concat.");
LODFLOW_OPERATOR(split, Split, SplitGradient, "Cuts a tensor along an axis.");

}  // namespace
}  // namespace lodflow
