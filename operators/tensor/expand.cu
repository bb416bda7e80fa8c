// Operators that tile a tensor. Each is a rule for how often, on each axis.
#include "framework/registry.h"
#include "operators/axes.h"
#include "operators/box_copy.h"
#include "operators/overrides.h"

namespace lodflow {
namespace {

struct Tiling {
  Dims tile;  // X's shape, with leading ones if the result has more axes.
  Dims out;

  int64_t Times(int axis) const { return tile[axis] == 0 ? 1 : out[axis] / tile[axis]; }
};

struct ByTimes {
  explicit ByTimes(Operator& op)
      : times(op, "expand_times", "The number of copies on each axis.",
              {"ExpandTimes", "expand_times_tensor"}) {}

  Tiling operator()(Context& ctx, const Dims& dims) const {
    if (!times.IsKnown(ctx)) return {dims, UnknownDims(dims.rank())};
    const Integers counts = times.Get(ctx);
    LODFLOW_CHECK(std::ssize(counts) == dims.rank() && std::ranges::min(counts) >= 0,
                  "expand_times is [{}]; it must be a count for each of {} axes", Join(counts),
                  dims.rank());
    Dims out;
    for (int i = 0; i < dims.rank(); ++i) out.push_back(Dims{dims[i], counts[i]}.Product());
    return {dims, out};
  }

  OverridableList times;
};

struct ToTarget {
  explicit ToTarget(Operator& op)
      : target(op.Input("target_tensor", "Each of its sizes is a multiple of X's.", kShapeOnly)) {}

  Tiling operator()(Context& ctx, const Dims& dims) const {
    const Dims& out = ctx.DimsOf(target);
    bool fits = out.rank() == dims.rank();
    for (int i = 0; fits && i < dims.rank(); ++i) {
      fits = MayEqual(out[i], dims[i]) || (dims[i] > 0 && out[i] % dims[i] == 0);
    }
    LODFLOW_CHECK(fits, "copies of {} do not fill {}", dims, out);
    return {dims, out};
  }

  InputSlot target;
};

struct ToShape {
  explicit ToShape(Operator& op)
      : shape(op, "shape", "The shape of the result, aligned at the right. -1 keeps X's size.",
              {"Shape", "expand_shapes_tensor"}) {}

  Tiling operator()(Context& ctx, const Dims& dims) const {
    const Dims wanted(shape.Get(ctx));
    Tiling tiling = {dims, wanted};
    while (tiling.tile.rank() < wanted.rank()) tiling.tile = WithNewAxis(tiling.tile, 0, 1);
    bool fits = wanted.rank() >= dims.rank();
    for (int i = 0; fits && shape.IsKnown(ctx) && i < wanted.rank(); ++i) {
      if (wanted[i] == -1) tiling.out[i] = tiling.tile[i];
      fits = MayEqual(tiling.tile[i], 1) || tiling.tile[i] == tiling.out[i];
    }
    LODFLOW_CHECK(fits, "cannot stretch {} to {}", dims, wanted);
    return tiling;
  }

  OverridableList shape;
};

template <class Rule>
struct Expand : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The copies. They keep X's LoD if axis 0 is as it was.");
  Rule rule{*this};

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    const Tiling tiling = rule(ctx, dims);
    ctx.SetShape(out, ctx.TypeOf(x), tiling.out);
    if (tiling.out.rank() == dims.rank() && MayEqual(tiling.out[0], dims[0])) ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Tiling tiling = rule(ctx, ctx.DimsOf(x));
    const Dims from = StridesOf(tiling.tile);
    const Dims to = StridesOf(tiling.out);
    Box box;
    for (int i = 0; i < from.rank(); ++i) {
      box.Add({tiling.Times(i), 0, tiling.tile[i] * to[i]});
      box.Add({tiling.tile[i], from[i], to[i]});
    }
    CopyBox(ctx.device(), box, ctx.Read<T>(x), ctx.Write<T>(out));
  }
};

// Adds up the copies, one axis at a time.
template <class Rule>
struct ExpandGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.", kShapeOnly);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  Rule rule{*this};

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), rule(ctx, ctx.DimsOf(x)).out);
    ctx.ShareShape(x, dx);
  }

  void Compute(Context& ctx) const {
    const Tiling tiling = rule(ctx, ctx.DimsOf(x));
    Tensor sum = ctx.Input<Tensor>(dout);
    for (int axis = 0; axis < tiling.out.rank(); ++axis) {
      if (tiling.Times(axis) == 1) continue;
      Tensor next(sum.dtype(), sum.dims().With(axis, tiling.tile[axis]));
      const AxisSplit tile = next.dims().Around(axis);
      ctx.device().SumAxis(sum.dtype(), sum.raw_data(),
                           {tile.outer, tiling.Times(axis), tile.count * tile.inner}, 1,
                           next.Allocate(ctx.device().allocator()));
      sum = next;
    }
    ctx.Share(sum, dx);
  }
};

#define LODFLOW_TILING(type, Rule, doc)                     \
  LODFLOW_OPERATOR(type, Expand<Rule>, PlainGradient, doc); \
  LODFLOW_KERNELS(type, Expand<Rule>, LODFLOW_ALL_TYPES);   \
  LODFLOW_OPERATOR(type##_grad, ExpandGrad<Rule>, NotDifferentiable, "The gradient of " #type ".")

LODFLOW_TILING(expand, ByTimes, "Tiles a tensor: [1, 2] twice is [1, 2, 1, 2].");
LODFLOW_TILING(expand_as, ToTarget, "Tiles a tensor to the shape of another.");
LODFLOW_TILING(expand_v2, ToShape, "Stretches axes of size 1, and adds leading ones.");

}  // namespace
}  // namespace lodflow
