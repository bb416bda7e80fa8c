// slice takes a block out of a tensor, and pad puts a tensor into a larger one. Each does the work
// of the other's gradient.
#include "framework/registry.h"
#include "operators/common/constants.h"
#include "operators/common/overrides.h"
#include "operators/tensor/selection.h"

namespace lodflow {
namespace {

struct SliceBase : Operator {
  SliceBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), input(Input("Input", "Any tensor.", flags)) {}
  InputSlot input;
  std::vector<int64_t> axes = RequiredAttr<std::vector<int64_t>>("axes", "The axes to cut.");
  OverridableList starts{*this,
                         "starts",
                         "The first index on each. Below 0 counts from the end.",
                         {"StartsTensor", "StartsTensorList"}};
  OverridableList ends{*this,
                       "ends",
                       "The index after the last. Both are clamped to the axis.",
                       {"EndsTensor", "EndsTensorList"}};
  std::vector<int64_t> decrease =
      Attr("decrease_axis", std::vector<int64_t>(), "Axes to remove, which must end up of size 1.");

  Selection BlockOf(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(input);
    const AxisSet removed = AxesOf(dims, decrease);
    Selection block(dims);
    if (!starts.IsKnown(ctx) || !ends.IsKnown(ctx)) {
      for (const int64_t axis : axes) block.Narrow(dims.Axis(axis), 0, kUnknown);
      return block;
    }
    const Integers firsts = starts.Get(ctx);
    const Integers lasts = ends.Get(ctx);
    LODFLOW_CHECK(firsts.size() == axes.size() && lasts.size() == axes.size(),
                  "there are {} axes, but {} starts and {} ends", axes.size(), firsts.size(),
                  lasts.size());
    for (size_t i = 0; i < axes.size(); ++i) {
      const int axis = dims.Axis(axes[i]);
      const int64_t size = dims[axis];
      if (size == kUnknown) continue;
      const auto clamp = [&](int64_t at) {
        return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size);
      };
      // Fluid writes x[i] as the range from i to i + 1, even if i turns out to be -1.
      const bool is_last = removed[axis] && firsts[i] == -1 && lasts[i] == 0;
      const int64_t begin = clamp(firsts[i]);
      const int64_t count = std::max(is_last ? size : clamp(lasts[i]), begin) - begin;
      LODFLOW_CHECK(!removed[axis] || count > 0 || (firsts[i] >= -size && firsts[i] < size),
                    "index {} is outside an axis of size {}", firsts[i], size);
      block.Narrow(axis, begin, count);
    }
    return block;
  }

  Dims OutDims(Context& ctx) const {
    const Dims sizes = BlockOf(ctx).sizes;
    for (const int64_t axis : decrease) {
      LODFLOW_CHECK(MayEqual(sizes[sizes.Axis(axis)], 1), "cannot remove axis {} of the shape {}",
                    axis, sizes);
    }
    return WithoutAxes(sizes, AxesOf(sizes, decrease));
  }
};

struct Slice : SliceBase {
  explicit Slice(const OpDesc* desc) : SliceBase(desc, 0) {}
  OutputSlot out = Output("Out", "The block. It keeps the LoD unless axis 0 is cut.");

  std::vector<InputSlot> Copies() const override { return {input}; }
  Independence Independent(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(input);
    return RowWise({input}).If(!AxesOf(dims, axes)[0] && !AxesOf(dims, decrease)[0]);
  }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(input);
    ctx.SetShape(out, ctx.TypeOf(input), OutDims(ctx));
    if (!AxesOf(dims, axes)[0] && !AxesOf(dims, decrease)[0]) ctx.ShareLoD(input, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    BlockOf(ctx).Take(ctx.device(), ctx.Read<T>(input), ctx.Write<T>(out));
  }
};

struct SliceGrad : SliceBase {
  explicit SliceGrad(const OpDesc* desc) : SliceBase(desc, kShapeOnly) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dinput = Output("Input@GRAD", "The gradient of Input.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(input), OutDims(ctx));
    ctx.ShareShape(input, dinput);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Selection block = BlockOf(ctx);
    block.Put(ctx.device(), ctx.Read<T>(dout), block.sizes, ctx.WriteZeros<T>(dinput));
  }
};

LODFLOW_OPERATOR(slice, Slice, PlainGradient, "A range on each of some axes, as in Python.");
LODFLOW_KERNELS(slice, Slice, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(slice, SliceGrad, float, double);

struct PadBase : Operator {
  using Operator::Operator;
  std::vector<int64_t> paddings = RequiredAttr<std::vector<int64_t>>(
      "paddings", "For each axis, how much goes before it and how much after.");

  // `dims` with the padding added, or with `sign` -1 removed.
  Dims Padded(Dims dims, int sign) const {
    LODFLOW_CHECK(std::ssize(paddings) == 2 * dims.rank() &&
                      std::ranges::all_of(paddings, [](int64_t p) { return p >> 31 == 0; }),
                  "paddings is [{}]; it must be two sizes for each of {} axes", Join(paddings),
                  dims.rank());
    for (int axis = 0; axis < dims.rank(); ++axis) {
      if (dims[axis] == kUnknown) continue;
      dims[axis] += sign * (paddings[2 * axis] + paddings[2 * axis + 1]);
      LODFLOW_CHECK(dims[axis] >= 0, "axis {} is smaller than its padding", axis);
    }
    return dims;
  }

  bool KeepsRows() const { return paddings.size() >= 2 && paddings[0] == 0 && paddings[1] == 0; }

  Selection Inside(const Dims& padded) const {
    const Dims sizes = Padded(padded, -1);
    Selection block(padded);
    for (int i = 0; i < padded.rank(); ++i) block.Narrow(i, paddings[2 * i], sizes[i]);
    return block;
  }
};

struct Pad : PadBase {
  using PadBase::PadBase;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The result. It keeps the LoD unless axis 0 is padded.");
  double value = Attr("pad_value", 0.0, "The value of the new elements.");

  std::vector<InputSlot> Copies() const override { return std::vector(value == 0 ? 1 : 0, x); }
  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}).If(KeepsRows()); }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(x), Padded(ctx.DimsOf(x), 1));
    if (KeepsRows()) ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Tensor& result = *ctx.Output<Tensor>(out);
    const T filler = ConstantAs<T>(value);
    T* y = ctx.Write<T>(out);
    ctx.device().Fill(kTypeOf<T>, y, result.numel(), &filler);
    Inside(result.dims()).Put(ctx.device(), ctx.Read<T>(x), ctx.DimsOf(x), y);
  }
};

struct PadGrad : PadBase {
  using PadBase::PadBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  InputSlot x = Input("X", "The forward input, for its LoD.", kOptional | kShapeOnly);
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.SetShape(dx, ctx.TypeOf(dout), Padded(ctx.DimsOf(dout), -1));
    if (ctx.Has(x) || KeepsRows()) ctx.ShareLoD(ctx.Has(x) ? x : dout, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    Inside(ctx.DimsOf(dout)).Take(ctx.device(), ctx.Read<T>(dout), ctx.Write<T>(dx));
  }
};

LODFLOW_OPERATOR(pad, Pad, PlainGradient, "Surrounds a tensor with a constant.");
LODFLOW_KERNELS(pad, Pad, LODFLOW_NUMBER_TYPES);
LODFLOW_GRADIENT(pad, PadGrad, float, double);

}  // namespace
}  // namespace lodflow
