#include "framework/registry.h"
#include "operators/common/joining.h"
#include "operators/common/overrides.h"
#include "operators/common/paired_rows.h"

namespace lodflow {
namespace {

struct ConcatBase : Operator {
  ConcatBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), x(Input("X", "Tensors that differ only on `axis`.", kList | flags)) {}
  InputSlot x;
  Overridable<int64_t> axis{*this, "axis", 0, "The axis on which they are joined.", "AxisTensor"};

  int Axis(Context& ctx) const { return ctx.DimsOf(x[0]).Axis(axis.Get(ctx)); }
  int64_t RowsBeforeAxis(Context& ctx) const { return ctx.DimsOf(x[0]).Product(0, Axis(ctx)); }

  Dims OutDims(Context& ctx) const {
    Dims dims = ctx.DimsOf(x[0]);
    if (!axis.IsKnown(ctx)) return UnknownDims(dims.rank());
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

  std::vector<InputSlot> Copies() const override { return {x}; }
  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(axis.IsKnown(ctx) && Axis(ctx) != 0);
  }

  void InferShape(Context& ctx) const override {
    if (axis.IsKnown(ctx) && Axis(ctx) != 0) ExpectAllAligned(ctx, {x});
    ctx.SetShape(out, ctx.TypeOf(x[0]), OutDims(ctx));
    if (!axis.IsKnown(ctx) || Axis(ctx) != 0) return ctx.ShareLoD(x[0], out);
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
  Overridable<int64_t> axis{*this, "axis", 0, "The axis to cut.", "AxisTensor"};
  int num = Attr("num", 0, "The number of equal parts.");
  OverridableList sizes{*this,
                        "sections",
                        "Or the size of each part; one may be -1.",
                        {.each = "SectionsTensorList"}};

  int64_t SizeOfPart(const Integers& sections, int part, int64_t whole) const {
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

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(axis.IsKnown(ctx) && ctx.DimsOf(x).Axis(axis.Get(ctx)) != 0);
  }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    const int at = dims.Axis(axis.Get(ctx));
    const Integers sections = sizes.Get(ctx);
    const bool known = axis.IsKnown(ctx) && sizes.IsKnown(ctx);
    LODFLOW_CHECK(out.size == (num > 0 ? num : std::ssize(sections)),
                  "there are {} outputs, but num is {} and sections is [{}]", out.size, num,
                  Join(sections));
    int64_t total = 0;
    for (int k = 0; k < out.size; ++k) {
      LODFLOW_CHECK(ctx.Wants(out[k]), "every part must be named");
      const int64_t size = known ? SizeOfPart(sections, k, dims[at]) : kUnknown;
      total = size >= 0 && total >= 0 ? total + size : kUnknown;
      LODFLOW_CHECK(
          !known || dims[at] == kUnknown ||
              (total >= 0 && total <= dims[at] && (k + 1 < out.size || total == dims[at])),
          "the sections [{}] do not add up to {}", Join(sections), dims[at]);
      ctx.SetShape(out[k], ctx.TypeOf(x),
                   axis.IsKnown(ctx) ? dims.With(at, size) : UnknownDims(dims.rank()));
      if (at != 0 || !axis.IsKnown(ctx)) ctx.ShareLoD(x, out[k]);
    }
  }

  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const auto parts = ctx.MultiOutput<Tensor>(out);
    SplitParts(ctx.device(), ctx.Input<Tensor>(x), dims.Product(0, dims.Axis(axis.Get(ctx))), parts,
               parts);
  }
};

void SplitGradient(GradientMaker& g) {
  const std::string dx = g.InputGradient("X")[0];
  OpDesc op = {"concat", {{"X", g.OutputGradient("Out")}}, {{"Out", {dx}}}, g.attrs()};
  if (!g.Input("AxisTensor").empty()) op.SetInput("AxisTensor", g.Input("AxisTensor"));
  g.Add(op);
  g.Add(CompleteGradientOp(dx, g.Input("X")[0], dx));  // For X's LoD.
}

LODFLOW_OPERATOR(concat, Concat, PlainGradient, "Joins tensors along an axis.");
LODFLOW_GRADIENT(concat, ConcatGrad);
LODFLOW_OPERATOR(split, Split, SplitGradient, "Cuts a tensor along an axis.");

}  // namespace
}  // namespace lodflow
