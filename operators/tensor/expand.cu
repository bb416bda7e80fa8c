// Operators that tile a tensor. Each is a rule for how often, on each axis.
#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/common/box_copy.h"
#include "operators/common/overrides.h"
#include "operators/math/broadcast.h"
#include "operators/tensor/shape_attribute.h"

namespace lodflow {
namespace {

struct Tiling {
  Dims tile;  // X's shape, with leading ones if the result has more axes.
  Dims out;

  int64_t Times(int axis) const { return tile[axis] == 0 ? 1 : out[axis] / tile[axis]; }
};

Dims WithLeadingOnes(Dims dims, int rank) {
  while (dims.rank() < rank) dims = WithNewAxis(dims, 0, 1);
  return dims;
}

// In `wanted`, kUnknown keeps X's size if `keeps`.
Tiling Stretching(const Dims& dims, const Dims& wanted, bool keeps) {
  Tiling tiling = {WithLeadingOnes(dims, wanted.rank()), WithLeadingOnes(wanted, 1)};
  bool fits = tiling.out.rank() >= dims.rank();
  for (int i = 0; fits && i < wanted.rank(); ++i) {
    if (keeps && wanted[i] == kUnknown) tiling.out[i] = tiling.tile[i];
    fits = MayEqual(tiling.tile[i], 1) || MayEqual(tiling.tile[i], tiling.out[i]);
  }
  LODFLOW_CHECK(fits, "cannot stretch {} to {}", dims, wanted);
  return tiling;
}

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

struct ByLastTimes {
  explicit ByLastTimes(Operator& op)
      : times(op, "repeat_times", "The number of copies on each axis, aligned at the right.",
              {"RepeatTimes", "repeat_times_tensor"}) {}

  Tiling operator()(Context& ctx, const Dims& dims) const {
    const Dims counts = WithLeadingOnes(Dims(times.Get(ctx)), dims.rank());
    LODFLOW_CHECK(!times.IsKnown(ctx) || std::ranges::min(counts) >= 0,
                  "repeat_times is {}; a count cannot be negative", counts);
    Tiling tiling = {WithLeadingOnes(dims, counts.rank()), {}};
    for (int i = 0; i < counts.rank(); ++i) {
      tiling.out.push_back(Dims{tiling.tile[i], counts[i]}.Product());
    }
    return tiling;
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
    return Stretching(dims, Dims(shape.Get(ctx)), shape.IsKnown(ctx));
  }

  OverridableList shape;
};

// The shape may be stretched too.
struct WithShape {
  explicit WithShape(Operator& op)
      : shape(op, "shape", "The shape to broadcast X with, aligned at the right.", {"Shape"}) {}

  Tiling operator()(Context& ctx, const Dims& dims) const {
    const Dims other = Dims(shape.Get(ctx)).AtLeast1D();
    const Dims out = Align(dims, shape.IsKnown(ctx) ? Known(other) : other, -1).out;
    return {WithLeadingOnes(dims, out.rank()), out};
  }

  OverridableList shape;
};

struct ToShapeOf {
  explicit ToShapeOf(Operator& op)
      : like(op.Input("Y", "Its shape overrides `target_shape`.", kOptional | kShapeOnly)),
        shape(op.Attr("target_shape", std::vector<int64_t>(), "The shape of the result.")) {}

  Tiling operator()(Context& ctx, const Dims& dims) const {
    return ctx.Has(like) ? Stretching(dims, ctx.DimsOf(like), false)
                         : Stretching(dims, shape, true);
  }

  InputSlot like;
  Dims shape;
};

template <class T>
void CopyTiles(DeviceContext& device, const Tiling& tiling, const T* tile, T* out) {
  const Dims from = StridesOf(tiling.tile);
  const Dims to = StridesOf(tiling.out);
  Box box;
  for (int i = 0; i < from.rank(); ++i) {
    box.Add({tiling.Times(i), 0, tiling.tile[i] * to[i]});
    box.Add({tiling.tile[i], from[i], to[i]});
  }
  CopyBox(device, box, tile, out);
}

template <class Rule>
struct Expand : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The copies. They keep X's LoD if axis 0 is as it was.");
  Rule rule{*this};

  std::vector<InputSlot> Copies() const override { return {x}; }

  // The first axis is left alone if one row would give one row.
  Independence Independent(Context& ctx) const override {
    const Dims result = rule(ctx, ctx.DimsOf(x).With(0, 1)).out;
    return RowWise({x}).If(result.rank() == ctx.DimsOf(x).rank() && result[0] == 1);
  }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    const Tiling tiling = rule(ctx, dims);
    ctx.SetShape(out, ctx.TypeOf(x), tiling.out);
    if (tiling.out.rank() == dims.rank() && MayEqual(tiling.out[0], dims[0])) ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    CopyTiles(ctx.device(), rule(ctx, ctx.DimsOf(x)), ctx.Read<T>(x), ctx.Write<T>(out));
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
  LODFLOW_GRADIENT(type, ExpandGrad<Rule>)

LODFLOW_TILING(expand, ByTimes, "Tiles a tensor: [1, 2] twice is [1, 2, 1, 2].");
LODFLOW_TILING(expand_as, ToTarget, "Tiles a tensor to the shape of another.");
LODFLOW_TILING(expand_v2, ToShape, "Stretches axes of size 1, and adds leading ones.");
LODFLOW_TILING(broadcast_with, WithShape, "X times ones of a shape, as NumPy broadcasts that.");
LODFLOW_TILING(expand_as_v2, ToShapeOf, "Like expand_v2, to the shape of another tensor.");
LODFLOW_TILING(tile, ByLastTimes, "Like expand, but with any number of counts, as in NumPy.");

struct BroadcastTensors : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Tensors of one type.", kList);
  OutputSlot out = Output("Out", "Each of them in the shape of their sum, with no LoD.", kList);

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(out.size == x.size, "X has {} variables, but Out has {}", x.size, out.size);
    Dims dims = ctx.DimsOf(x[0]);
    for (int i = 1; i < x.size; ++i) {
      ctx.ExpectType(x[i], ctx.TypeOf(x[0]));
      dims = Align(dims, ctx.DimsOf(x[i]), -1).out;
    }
    for (int i = 0; i < out.size; ++i) ctx.SetShape(out[i], ctx.TypeOf(x[0]), dims);
  }

  template <class T>
  void Compute(Context& ctx) const {
    for (int i = 0; i < out.size; ++i) {
      if (!ctx.Wants(out[i])) continue;
      const Tiling tiling = Stretching(ctx.DimsOf(x[i]), ctx.Output<Tensor>(out[i])->dims(), false);
      CopyTiles(ctx.device(), tiling, ctx.Read<T>(x[i]), ctx.Write<T>(out[i]));
    }
  }
};

void BroadcastTensorsGradient(GradientMaker& g) {
  const Names dx = g.InputGradient("X");
  const Names dout = g.OutputGradient("Out");
  for (size_t i = 0; i < dx.size(); ++i) {
    g.Add({"expand_as_v2_grad",
           {{"X", {g.Input("X")[i]}}, {"Y", {dout[i]}}, {"Out@GRAD", {dout[i]}}},
           {{"X@GRAD", {dx[i]}}}});
  }
}

LODFLOW_OPERATOR(broadcast_tensors, BroadcastTensors, BroadcastTensorsGradient,
                 "Stretches tensors to one shape.");
LODFLOW_KERNELS(broadcast_tensors, BroadcastTensors, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
