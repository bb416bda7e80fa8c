// Operators that give a tensor another shape, as a view. Each is a rule from shape to shape.
#include "framework/registry.h"
#include "operators/common/overrides.h"
#include "operators/common/paddle2.h"
#include "operators/common/shape_record.h"

namespace lodflow {
namespace {

struct Reshape {
  explicit Reshape(Operator& op)
      : shape(op, "shape", "The new shape. 0 copies X's size on that axis; one -1 is worked out.",
              {.whole = "Shape", .each = "ShapeTensor", .each_wins = true}),
        allow_zero(op.Attr("allow_zero", false, "Whether a 0 in `shape` is a size instead.")) {}

  // Copied axes are left out of the arithmetic, since their sizes may be unknown, or 0.
  Dims operator()(Context& ctx, const Dims& old) const {
    const Dims wanted(shape.Get(ctx));
    if (!shape.IsKnown(ctx)) return wanted;
    Dims dims = wanted.AtLeast1D();
    AxisSet copied;
    AxisSet open;
    for (int axis = 0; axis < dims.rank(); ++axis) {
      copied[axis] = !allow_zero && dims[axis] == 0 && axis < old.rank();
      open[axis] = dims[axis] == -1;
      if (copied[axis]) dims[axis] = old[axis];
    }
    LODFLOW_CHECK(open.count() <= 1, "the shape {} has more than one -1", wanted);
    const int64_t rest = WithoutAxes(old, copied).Product();
    const int64_t given = WithoutAxes(dims, copied | open).Product();
    for (int axis = 0; axis < dims.rank(); ++axis) {
      if (open[axis] && rest != kUnknown) dims[axis] = given > 0 ? rest / given : 0;
    }
    LODFLOW_CHECK(MayEqual(dims.Product(), old.Product()), "cannot reshape {} to {}", old, wanted);
    return dims;
  }

  OverridableList shape;
  bool allow_zero;
};

struct Squeeze {
  explicit Squeeze(Operator& op)
      : axes(op.Attr("axes", std::vector<int64_t>(), "The axes to consider; [] is all.")),
        strict(op.Attr("strict", false, "Whether it is an error if one that is named stays.")) {}

  // A size that only the run knows is taken to be 1 if its axis is named, as its author expects.
  Dims operator()(Context& /*ctx*/, const Dims& old) const {
    const AxisSet named = AxesOf(old, axes);
    AxisSet removed;
    for (int axis = 0; axis < old.rank(); ++axis) {
      removed[axis] = axes.empty() ? old[axis] == 1 : named[axis] && MayEqual(old[axis], 1);
    }
    LODFLOW_CHECK(!strict || (named & ~removed).none(), "cannot remove the axes [{}] of {}",
                  Join(axes), old);
    return WithoutAxes(old, removed);
  }

  std::vector<int64_t> axes;
  bool strict;
};

struct Unsqueeze {
  explicit Unsqueeze(Operator& op)
      : axes(op, "axes", "Where to insert an axis, one after another. -1 appends.",
             {.whole = "AxesTensor", .each = "AxesTensorList", .each_wins = true}),
        scalar(op, "X") {}

  Dims operator()(Context& ctx, const Dims& old) const {
    Dims dims = scalar.AxesOf(old);
    for (const int64_t axis : axes.Get(ctx)) dims = WithNewAxis(dims, axis, 1);
    if (dims.rank() == 0) return old;
    return axes.IsKnown(ctx) ? dims : UnknownDims(dims.rank());
  }

  OverridableList axes;
  MaybeScalar scalar;
};

struct Flatten {
  explicit Flatten(Operator& op)
      : axis(op.Attr("axis", 1, "How many leading axes are flattened into rows.")) {}

  Dims operator()(Context& /*ctx*/, const Dims& old) const {
    const int at = axis == old.rank() ? axis : old.Axis(axis);
    return {old.Product(0, at), old.Product(at, old.rank())};
  }

  int axis;
};

struct FlattenRange {
  explicit FlattenRange(Operator& op)
      : start(op.Attr("start_axis", 1, "The first of the axes that become one.")),
        stop(op.Attr("stop_axis", 1, "The last of them.")) {}

  Dims operator()(Context& /*ctx*/, const Dims& old) const {
    const int first = old.Axis(start);
    const int last = old.Axis(stop);
    LODFLOW_CHECK(first <= last, "start_axis {} comes after stop_axis {}", start, stop);
    Dims dims(std::span(old.begin(), first));
    dims.push_back(old.Product(first, last + 1));
    for (int axis = last + 1; axis < old.rank(); ++axis) dims.push_back(old[axis]);
    return dims;
  }

  int start;
  int stop;
};

template <class Rule, bool kRecords>
struct View : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "A view of X. It keeps the LoD if it has the same rows.");
  ShapeRecord record{*this, kRecords};
  Rule rule{*this};

  std::vector<InputSlot> Copies() const override { return {x}; }

  // The rows stay if they keep their size. If each is cut into several, the batch is still
  // separable.
  Independence Independent(Context& ctx) const override {
    const Dims& old = ctx.DimsOf(x);
    if constexpr (std::is_same_v<Rule, Squeeze>) {
      // With no axes named, it would remove the first axis of a batch of one row.
      return RowWise({x}).If(!rule.axes.empty() && !AxesOf(old, rule.axes)[0]);
    } else if constexpr (std::is_same_v<Rule, Reshape>) {
      if (rule.shape.overridden()) return {};
    }
    const Dims dims = rule(ctx, old);
    const int64_t before = old.With(0, 1).Product();
    const int64_t after = dims.With(0, 1).Product();
    if (dims[0] != kUnknown || before <= 0 || after <= 0) return {};
    return before == after ? RowWise({x}) : SequenceWise({x}).If(before % after == 0);
  }

  void InferShape(Context& ctx) const override {
    const Dims& old = ctx.DimsOf(x);
    const Dims dims = rule(ctx, old);
    ctx.SetShape(out, ctx.TypeOf(x), dims);
    // Comparing the rows' widths gives the answer even if their number is unknown, or 0.
    if (MayEqual(old.With(0, 1).Product(), dims.With(0, 1).Product())) ctx.ShareLoD(x, out);
    record.Infer(ctx, x);
  }

  void Compute(Context& ctx) const {
    ctx.Share(ctx.Input<Tensor>(x), out);
    record.Write(ctx);
  }
};

template <bool kRecords>
struct ViewGrad : Operator {
  using Operator::Operator;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  RecordedShape x{*this, kRecords};
  OutputSlot dx = Output("X@GRAD", "A view of it in X's shape.", kOptional);

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(MayEqual(ctx.DimsOf(dout).Product(), x.dims(ctx).Product()),
                  "cannot reshape {} to {}", ctx.DimsOf(dout), x.dims(ctx));
    x.ShareWith(ctx, dx, ctx.TypeOf(dout));
  }

  void Compute(Context& ctx) const { ctx.Share(ctx.Input<Tensor>(dout), dx); }
};

struct ToScalar : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A tensor of one element.");
  OutputSlot out = Output("Out", "A view of it with no axes.");

  void InferShape(Context& ctx) const override {
    ctx.ExpectScalar(x);
    ctx.SetShape(out, ctx.TypeOf(x), Dims::Scalar());
  }
  void Compute(Context& ctx) const { ctx.Share(ctx.Input<Tensor>(x), out); }
};
LODFLOW_OPERATOR(to_scalar, ToScalar, PlainGradient,
                 "Makes a true scalar, for a result. Operators see it in the shape [1].");
LODFLOW_GRADIENT(to_scalar, ViewGrad<false>);

template <class Rule>
using OldView = View<Rule, false>;
template <class Rule>
using NewView = View<Rule, true>;

#define LODFLOW_VIEW(type, Rule, doc)                                                    \
  LODFLOW_OPERATOR(type, OldView<Rule>, PlainGradient, "The older form of " #type "2."); \
  LODFLOW_GRADIENT(type, ViewGrad<false>);                                               \
  LODFLOW_OPERATOR(type##2, NewView<Rule>, PlainGradient, doc);                          \
  LODFLOW_GRADIENT(type##2, ViewGrad<true>)

LODFLOW_VIEW(reshape, Reshape, "The same elements in another shape.");
LODFLOW_VIEW(squeeze, Squeeze, "Removes axes of size 1.");
LODFLOW_VIEW(unsqueeze, Unsqueeze, "Inserts axes of size 1.");
LODFLOW_VIEW(flatten, Flatten, "The same elements as a matrix.");
LODFLOW_OPERATOR(flatten_contiguous_range, NewView<FlattenRange>, PlainGradient,
                 "Makes one axis of a range of axes.");
LODFLOW_GRADIENT(flatten_contiguous_range, ViewGrad<true>);

}  // namespace
}  // namespace lodflow
