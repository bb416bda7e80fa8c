#include "framework/registry.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

constexpr int64_t kPartLength = 128;

// Walks each part of the axis, from its entry in `starts`, or 0. Writes the running sums to `out`
// and the last of them to `totals`, either of which may be null.
template <class T>
void WalkParts(DeviceContext& device, AxisSplit axis, int64_t parts, bool exclusive, bool reverse,
               const T* in, const T* starts, T* out, T* totals) {
  ForEachStrip(
      device, axis.outer * parts, axis.inner, std::min(axis.count, kPartLength),
      LODFLOW_LAMBDA(int64_t item, int64_t first, int width) {
        const int64_t part = item * axis.inner + first;
        const int64_t begin = item % parts * kPartLength;
        // The start is added last, or each term would be rounded to its size.
        T start[kStripWidth];
        T sums[kStripWidth] = {};
        for (int k = 0; k < width; ++k) start[k] = starts != nullptr ? starts[part + k] : 0;
        for (int64_t step = begin; step < Min(begin + kPartLength, axis.count); ++step) {
          const int64_t j = reverse ? axis.count - 1 - step : step;
          const int64_t i = (item / parts * axis.count + j) * axis.inner + first;
          for (int k = 0; k < width; ++k) {
            const T next = sums[k] + in[i + k];
            if (out != nullptr) out[i + k] = start[k] + (exclusive ? sums[k] : next);
            sums[k] = next;
          }
        }
        for (int k = 0; totals != nullptr && k < width; ++k) totals[part + k] = sums[k];
      });
}

// A long axis is cut into parts, each of which starts from the sum of the totals before it.
template <class T>
void Scan(Context& ctx, AxisSplit axis, bool exclusive, bool reverse, const T* in, T* out) {
  const int64_t parts = (axis.count + kPartLength - 1) / kPartLength;
  T* starts = nullptr;
  if (parts > 1) {
    T* totals = ctx.Scratch<T>(axis.outer * parts * axis.inner);
    starts = ctx.Scratch<T>(axis.outer * parts * axis.inner);
    WalkParts<T>(ctx.device(), axis, parts, exclusive, reverse, in, nullptr, nullptr, totals);
    Scan<T>(ctx, {axis.outer, parts, axis.inner}, true, false, totals, starts);
  }
  WalkParts<T>(ctx.device(), axis, parts, exclusive, reverse, in, starts, out, nullptr);
}

struct Cumsum : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The sums, with X's shape and LoD.");
  int axis = Attr("axis", -1, "The axis to add along.");
  bool exclusive = Attr("exclusive", false, "Whether a sum leaves out its own element.");
  bool reverse = Attr("reverse", false, "Whether to start at the end.");
  bool flatten = Attr("flatten", false, "Whether to take X as one vector, which Out then is.");

  Dims OutDims(Context& ctx) const {
    return flatten ? Dims{ctx.DimsOf(x).Product()} : ctx.DimsOf(x);
  }

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(!flatten && ctx.DimsOf(x).Axis(axis) != 0);
  }

  void InferShape(Context& ctx) const override {
    OutDims(ctx).Axis(axis);
    ctx.SetShape(out, ctx.TypeOf(x), OutDims(ctx));
    if (!flatten) ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Dims dims = OutDims(ctx);
    Scan(ctx, dims.Around(dims.Axis(axis)), exclusive, reverse, ctx.Read<T>(x), ctx.Write<T>(out));
  }
};

// The same sums from the other end, in X's shape.
void CumsumGradient(GradientMaker& g) {
  const Names dx = g.InputGradient("X");
  OpDesc op = {"cumsum", {{"X", g.OutputGradient("Out")}}, {{"Out", dx}}, g.attrs()};
  const Attribute* reverse = op.FindAttr("reverse");
  op.SetAttr("reverse", reverse == nullptr || !reverse->As<bool>());
  g.Add(op);
  g.Add({"reshape_grad", {{"X", g.Input("X")}, {"Out@GRAD", dx}}, {{"X@GRAD", dx}}});
}

LODFLOW_OPERATOR(cumsum, Cumsum, CumsumGradient, "Running sums along an axis.");
LODFLOW_KERNELS(cumsum, Cumsum, LODFLOW_NUMBER_TYPES);

}  // namespace
}  // namespace lodflow
