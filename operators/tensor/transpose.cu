// Operators that put the same elements in another order.
#include "framework/registry.h"
#include "operators/common/box_copy.h"
#include "operators/common/kept_lod.h"
#include "operators/common/shape_record.h"

namespace lodflow {
namespace {

struct TransposeBase : Operator {
  explicit TransposeBase(const OpDesc* desc) : Operator(desc) {
    if (order.empty()) order = {0};  // A scalar has one axis here, and none in Paddle.
  }
  std::vector<int64_t> order =
      RequiredAttr<std::vector<int64_t>>("axis", "For each axis of Out, that of X.");

  Dims Permuted(const Dims& dims) const {
    LODFLOW_CHECK(std::ssize(order) == dims.rank() && AxesOf(dims, order).count() == order.size(),
                  "axis is [{}]; it must name each of X's {} axes once", Join(order), dims.rank());
    Dims permuted;
    for (const int64_t axis : order) permuted.push_back(dims[dims.Axis(axis)]);
    return permuted;
  }

  // Between X's layout and Out's, in the order of the one that is written.
  Box Between(const Dims& dims, bool to_out) const {
    const Dims in_x = StridesOf(dims);
    const Dims in_out = StridesOf(Permuted(dims));
    std::array<Box::Axis, Dims::kMaxRank> axes;
    for (int i = 0; i < dims.rank(); ++i) {
      const int axis = dims.Axis(order[i]);
      axes[to_out ? i : axis] = {dims[axis], in_x[axis], in_out[i]};
    }
    Box box;
    for (int i = 0; i < dims.rank(); ++i) box.Add(axes[i]);
    return to_out ? box : box.Reversed();
  }
};

template <bool kRecords>
struct Transpose : TransposeBase {
  explicit Transpose(const OpDesc* desc) : TransposeBase(desc), lod(desc) {}
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The result. It keeps the LoD if axis 0 stays first.");
  ShapeRecord record{*this, kRecords};
  KeptLoD lod;

  bool KeepsRows(Context& ctx) const { return ctx.DimsOf(x).Axis(order[0]) == 0; }

  std::vector<InputSlot> Copies() const override { return {x}; }
  Independence Independent(Context& ctx) const override { return RowWise({x}).If(KeepsRows(ctx)); }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(x), Permuted(ctx.DimsOf(x)));
    if (KeepsRows(ctx)) lod.Share(ctx, x, out);
    record.Infer(ctx, x);
  }

  template <class T>
  void Compute(Context& ctx) const {
    record.Write(ctx);
    const Box box = Between(ctx.DimsOf(x), true);
    // Moving axes of size 1 leaves the elements in their order.
    if (box.rank == 1 && box.count > 0) return ctx.Share(ctx.Input<Tensor>(x), out);
    CopyBox(ctx.device(), box, ctx.Read<T>(x), ctx.Write<T>(out));
  }
};

template <bool kRecords>
struct TransposeGrad : TransposeBase {
  using TransposeBase::TransposeBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  RecordedShape x{*this, kRecords};
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(dout), Permuted(x.dims(ctx)));
    x.ShareWith(ctx, dx, ctx.TypeOf(dout));
  }

  template <class T>
  void Compute(Context& ctx) const {
    CopyBox(ctx.device(), Between(x.dims(ctx), false), ctx.Read<T>(dout), ctx.Write<T>(dx));
  }
};

LODFLOW_OPERATOR(transpose, Transpose<false>, PlainGradient, "The older form of transpose2.");
LODFLOW_KERNELS(transpose, Transpose<false>, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(transpose, TransposeGrad<false>, float, double);
LODFLOW_OPERATOR(transpose2, Transpose<true>, PlainGradient, "Puts the axes in another order.");
LODFLOW_KERNELS(transpose2, Transpose<true>, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(transpose2, TransposeGrad<true>, float, double);

struct Reverse : Operator {
  explicit Reverse(const OpDesc* desc) : Operator(desc), lod(desc) {}
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The result. It keeps the LoD unless axis 0 is reversed.");
  KeptLoD lod;
  std::vector<int64_t> axes = RequiredAttr<std::vector<int64_t>>("axis", "The axes to reverse.");

  std::vector<InputSlot> Copies() const override { return {x}; }
  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(!AxesOf(ctx.DimsOf(x), axes)[0]);
  }

  void InferShape(Context& ctx) const override {
    ctx.ShareDim(x, out);
    if (!AxesOf(ctx.DimsOf(x), axes)[0]) lod.Share(ctx, x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const Dims strides = StridesOf(dims);
    const AxisSet reversed = AxesOf(dims, axes);
    Box box;
    int64_t first = 0;
    for (int i = 0; i < dims.rank(); ++i) {
      box.Add({dims[i], reversed[i] ? -strides[i] : strides[i], strides[i]});
      if (reversed[i] && dims[i] > 0) first += (dims[i] - 1) * strides[i];
    }
    CopyBox(ctx.device(), box, ctx.Read<T>(x) + (box.count > 0 ? first : 0), ctx.Write<T>(out));
  }
};

void ReverseGradient(GradientMaker& g) {
  const std::string dx = g.InputGradient("X")[0];
  g.Add({"reverse", {{"X", g.OutputGradient("Out")}}, {{"Out", {dx}}}, g.attrs()});
  g.Add(CompleteGradientOp(dx, g.Input("X")[0], dx));  // For X's LoD.
}

LODFLOW_OPERATOR(reverse, Reverse, ReverseGradient, "Reverses the order along some axes.");
LODFLOW_KERNELS(reverse, Reverse, LODFLOW_ALL_TYPES);
LODFLOW_OPERATOR(flip, Reverse, ReverseGradient, "The same as reverse.");
LODFLOW_KERNELS(flip, Reverse, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
