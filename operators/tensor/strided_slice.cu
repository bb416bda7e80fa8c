// Reads and writes what Python's x[start:end:step] selects.
#include "framework/registry.h"
#include "operators/common/overrides.h"
#include "operators/math/broadcast.h"
#include "operators/tensor/selection.h"
#include "operators/tensor/written_values.h"

namespace lodflow {
namespace {

// The two operators spell their attributes differently, and differ where a backward range ends
// before the axis starts: Paddle's strided_slice then leaves out index 0.
template <bool kWrites>
struct Selecting : Operator {
  Selecting(const OpDesc* desc, unsigned flags)
      : Operator(desc), input(Input("Input", "Any tensor.", flags)) {}
  InputSlot input;
  std::vector<int64_t> axes = RequiredAttr<std::vector<int64_t>>("axes", "The axes to index.");
  OverridableList starts{*this,
                         "starts",
                         "The first index on each. Below 0 counts from the end.",
                         {kWrites ? "" : "StartsTensor", "StartsTensorList"}};
  OverridableList ends{*this,
                       "ends",
                       "The bound, likewise. With a negative step, -1 is the one before index 0.",
                       {kWrites ? "" : "EndsTensor", "EndsTensorList"}};
  OverridableList steps{
      *this,
      kWrites ? "steps" : "strides",
      "The step on each; not 0.",
      {kWrites ? "" : "StridesTensor", kWrites ? "StepsTensorList" : "StridesTensorList"}};
  std::vector<int64_t> decrease =
      Attr(kWrites ? "decrease_axes" : "decrease_axis", std::vector<int64_t>(),
           "Axes that have one index and not a range, and so are removed.");
  bool from_end = !kWrites && Attr("ends_from_end", false,
                                   "Whether -1 in `ends` is always the last index, as in Python.");

  // The first index, and how many there are.
  std::pair<int64_t, int64_t> Indices(int64_t size, int64_t start, int64_t end,
                                      int64_t step) const {
    LODFLOW_CHECK(step != 0 && step > -(int64_t{1} << 62) && step < int64_t{1} << 62,
                  "a step cannot be {}", step);
    start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
    if (step > 0) {
      end = std::clamp<int64_t>(end < 0 ? end + size : end, start, size);
      return {start, (end - start + step - 1) / step};
    }
    start = std::min(start, size - 1);
    if (end < (from_end ? 0 : -1))
      end = std::max<int64_t>(end + size, kWrites || from_end ? -1 : 0);
    return {start, (start - std::min(end, start) - step - 1) / -step};
  }

  Selection Select(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(input);
    const AxisSet removed = AxesOf(dims, decrease);
    LODFLOW_CHECK(AxesOf(dims, axes).count() == axes.size(), "axes is [{}], which repeats one",
                  Join(axes));
    const bool known = starts.IsKnown(ctx) && ends.IsKnown(ctx) && steps.IsKnown(ctx);
    const Integers firsts = starts.Get(ctx);
    const Integers lasts = ends.Get(ctx);
    const Integers strides = steps.Get(ctx);
    LODFLOW_CHECK(!known || (firsts.size() == axes.size() && lasts.size() == axes.size() &&
                             strides.size() == axes.size()),
                  "there are {} axes, but {} starts, {} ends and {} steps", axes.size(),
                  firsts.size(), lasts.size(), strides.size());
    Selection selection(dims);
    for (size_t i = 0; i < axes.size(); ++i) {
      const int axis = dims.Axis(axes[i]);
      selection.sizes[axis] = kUnknown;
      if (!known || dims[axis] == kUnknown) continue;
      // Paddle writes x[i] as the range from i to i + 1, even if i turns out to be -1.
      const bool is_last = removed[axis] && firsts[i] == -1 && lasts[i] == 0;
      const auto [first, count] =
          Indices(dims[axis], firsts[i], is_last ? dims[axis] : lasts[i], strides[i]);
      selection.Narrow(axis, first, count, strides[i]);
    }
    for (int axis = 0; axis < dims.rank(); ++axis) {
      LODFLOW_CHECK(!removed[axis] || MayEqual(selection.sizes[axis], 1),
                    "cannot remove axis {} of the shape {}", axis, selection.sizes);
    }
    return selection;
  }

  Dims SelectedDims(Context& ctx) const {
    return WithoutAxes(Select(ctx).sizes, AxesOf(ctx.DimsOf(input), decrease));
  }
};

struct StridedSlice : Selecting<false> {
  explicit StridedSlice(const OpDesc* desc) : Selecting(desc, 0) {}
  OutputSlot out = Output("Out", "The selection. It keeps the LoD unless axis 0 is indexed.");

  bool KeepsRows(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(input);
    return !AxesOf(dims, axes)[0] && !AxesOf(dims, decrease)[0];
  }

  std::vector<InputSlot> Copies() const override { return {input}; }
  Independence Independent(Context& ctx) const override {
    return RowWise({input}).If(KeepsRows(ctx));
  }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(input), SelectedDims(ctx));
    if (KeepsRows(ctx)) ctx.ShareLoD(input, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    Select(ctx).Take(ctx.device(), ctx.Read<T>(input), ctx.Write<T>(out));
  }
};

struct StridedSliceGrad : Selecting<false> {
  explicit StridedSliceGrad(const OpDesc* desc) : Selecting(desc, kShapeOnly) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dinput = Output("Input@GRAD", "The gradient of Input.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(input), SelectedDims(ctx));
    ctx.ShareShape(input, dinput);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Selection selection = Select(ctx);
    selection.Put(ctx.device(), ctx.Read<T>(dout), selection.sizes, ctx.WriteZeros<T>(dinput));
  }
};

LODFLOW_OPERATOR(strided_slice, StridedSlice, PlainGradient,
                 "Like slice, with a step on each axis.");
LODFLOW_KERNELS(strided_slice, StridedSlice, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(strided_slice, StridedSliceGrad, float, double);

struct SetValueBase : Selecting<true> {
  SetValueBase(const OpDesc* desc, unsigned flags)
      : Selecting(desc, flags),
        value(Input("ValueTensor", "The new values, which are broadcast to the selection.",
                    kOptional | flags)) {}
  InputSlot value;
  std::vector<int64_t> added = Attr("none_axes", std::vector<int64_t>(),
                                    "The axes before which the selection gains one of size 1.");

  // The values' shape on the axes of Input. They are matched with the selection's from the right.
  Dims Aligned(const Dims& values, const Dims& sizes) const {
    const AxisSet removed = AxesOf(sizes, decrease);
    int left = values.rank();
    const auto next = [&](int64_t size) {
      const int64_t own = left > 0 ? values[--left] : 1;
      LODFLOW_CHECK(MayEqual(own, 1) || MayEqual(own, size),
                    "values of the shape {} do not fit a selection of {}", values, sizes);
      return own;
    };
    Dims aligned = sizes;
    auto added_axis = added.rbegin();
    for (int axis = sizes.rank() - 1; axis >= 0; --axis) {
      for (; added_axis != added.rend() && *added_axis > axis; ++added_axis) next(1);
      aligned[axis] = removed[axis] ? 1 : next(sizes[axis]);
    }
    while (left > 0) next(1);
    return aligned;
  }

  template <class T>
  static void CopyAll(Context& ctx, InputSlot from, T* to) {
    const int64_t bytes = ctx.Input<Tensor>(from).bytes();
    if (bytes > 0) ctx.device().Copy(to, ctx.place(), ctx.Read<T>(from), ctx.place(), bytes);
  }
};

struct SetValue : SetValueBase {
  explicit SetValue(const OpDesc* desc) : SetValueBase(desc, 0) {}
  OutputSlot out = Output("Out", "Input with the new values, and with its LoD.");
  Dims shape =
      Dims(Attr("shape", std::vector<int64_t>(), "Without ValueTensor, the values' shape."));
  WrittenValues written{*this};

  void InferShape(Context& ctx) const override {
    if (ctx.Has(value)) {
      ctx.ExpectType(value, ctx.TypeOf(input));
      if (!AxesOf(ctx.DimsOf(input), axes)[0]) ctx.ExpectAligned(value, input);
    } else {
      ctx.ExpectType(input, written.dtype());
      written.ExpectToFill(shape);
    }
    Aligned(ctx.Has(value) ? ctx.DimsOf(value) : shape, Select(ctx).sizes);
    ctx.ShareShape(input, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Selection selection = Select(ctx);
    const Tensor values =
        ctx.Has(value) ? ctx.Input<Tensor>(value) : written.OnDevice(ctx, {shape.Product()});
    const Dims dims = Aligned(ctx.Has(value) ? values.dims() : shape, selection.sizes);
    T* result = ctx.Write<T>(out);
    CopyAll(ctx, input, result);
    selection.Put(ctx.device(), values.data<T>(), dims, result);
  }
};

struct SetValueGrad : SetValueBase {
  explicit SetValueGrad(const OpDesc* desc) : SetValueBase(desc, kShapeOnly) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dinput = Output("Input@GRAD", "The gradient of Input.", kOptional);
  OutputSlot dvalue = Output("ValueTensor@GRAD", "The gradient of ValueTensor.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectSameShape(dout, input);
    ctx.ShareShape(input, dinput);
    if (!ctx.Wants(dvalue)) return;
    ctx.ExpectType(value, ctx.TypeOf(input));
    ctx.ShareShape(value, dvalue);
  }

  template <class T>
  void Compute(Context& ctx) const {
    DeviceContext& device = ctx.device();
    const Selection selection = Select(ctx);
    if (ctx.Wants(dinput)) {
      T* zero = ctx.Scratch<T>(1);
      device.Zero(zero, sizeof(T));
      T* result = ctx.Write<T>(dinput);
      CopyAll(ctx, dout, result);
      selection.Put<T>(device, zero, Aligned({}, selection.sizes), result);
    }
    if (!ctx.Wants(dvalue)) return;
    Tensor taken(kTypeOf<T>, selection.sizes);
    selection.Take(device, ctx.Read<T>(dout),
                   reinterpret_cast<T*>(taken.Allocate(device.allocator())));
    const Broadcast broadcast(Aligned(ctx.DimsOf(value), selection.sizes), selection.sizes);
    if (broadcast.rank == 0) return ctx.Share(taken, dvalue);
    broadcast.SumBack(device, taken, ctx.WriteBytes(dvalue));
  }
};

LODFLOW_OPERATOR(set_value, SetValue, PlainGradient,
                 "A copy in which a selection has other values, as after x[start:end:step] = v.");
LODFLOW_KERNELS(set_value, SetValue, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(set_value, SetValueGrad, float, double);

}  // namespace
}  // namespace lodflow
