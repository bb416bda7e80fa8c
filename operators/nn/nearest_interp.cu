// Resizes images by taking the nearest cell. Sizes and positions are worked out in float32, as in
// Paddle, since their rounding decides which cell that is.
#include <cmath>

#include "framework/registry.h"
#include "operators/common/overrides.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct Resizing {
  LODFLOW_DEVICE int64_t Source(int64_t cell) const {
    const float at = ratio * static_cast<float>(cell);
    return Min(static_cast<int64_t>(rounds ? std::round(at) : at), from - 1);
  }

  int64_t from;
  int64_t to;
  float ratio = 1;
  bool rounds = false;
};

// Images as [planes, height, width, depth], where the channels are among the planes or the depth.
struct ResizeGeometry {
  // The cell of the input for one of the result.
  LODFLOW_DEVICE int64_t Source(int64_t cell) const {
    const int64_t line = cell / across.to;
    return (line / down.to * down.from + down.Source(line % down.to)) * across.from +
           across.Source(cell % across.to);
  }
  int64_t Cells() const { return planes * down.to * across.to; }

  int64_t planes;
  Resizing down;
  Resizing across;
  int64_t depth;
};

struct NearestBase : Operator {
  NearestBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), x(Input("X", "Images, [count, channels, height, width].", flags)) {}
  InputSlot x;
  OverridableList size{*this,
                       "size",
                       "The height and width of the result, which override all else.",
                       {.whole = "OutSize", .each = "SizeTensor", .each_wins = true}};
  InputSlot given_scale =
      Input("Scale", "One or two numbers, which override `scale`.", kOptional | kHostValue);
  std::vector<double> scale =
      Attr("scale", std::vector<double>(),
           "The factors for height and width, which override the next two.");
  int height = Attr("out_h", -1, "The height of the result.");
  int width = Attr("out_w", -1, "Its width.");
  bool aligns = Attr("align_corners", true, "Whether the corner cells of both images coincide.");
  bool channels_last = Choice("data_layout", {"NCHW", "NHWC"}, "NHWC has the channels last.") == 1;
  int first_axis = channels_last ? 1 : 2;

  // 0 if there is none. `axis` is 0 for the height and 1 for the width.
  float Factor(Context& ctx, int axis) const {
    if (!ctx.Has(given_scale)) return scale.size() > 1 ? scale[axis] : 0;
    return ctx.HostValue<double>(given_scale, ctx.DimsOf(given_scale).Product() > 1 ? axis : 0);
  }

  Resizing ResizingOf(Context& ctx, int axis) const {
    const int64_t from = ctx.DimsOf(x)[first_axis + axis];
    const Integers sizes = size.Get(ctx);
    LODFLOW_CHECK(sizes.empty() || sizes.size() == 2, "an image has two sizes, not {}",
                  sizes.size());
    if (ctx.building() && (from == kUnknown || size.overridden() || ctx.Has(given_scale))) {
      return {from, kUnknown};
    }
    const float factor = Factor(ctx, axis);
    double to = axis == 0 ? height : width;
    if (factor > 0) to = std::trunc(static_cast<float>(from) * factor);
    if (!sizes.empty()) to = sizes[axis];
    LODFLOW_CHECK(from > 0 && to >= 1 && to < 0x1p31, "cannot resize {} cells to {}", from, to);
    float ratio = factor > 0 ? 1.0 / factor : static_cast<float>(from) / static_cast<float>(to);
    if (aligns) ratio = static_cast<float>(from - 1) / static_cast<float>(std::max(to - 1, 1.0));
    return {from, static_cast<int64_t>(to), ratio, aligns};
  }

  ResizeGeometry Measure(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    LODFLOW_CHECK(dims.rank() == 4, "a batch of images has four axes, unlike {}", dims);
    ResizeGeometry g = {dims.Product(0, first_axis), ResizingOf(ctx, 0), ResizingOf(ctx, 1),
                        channels_last ? dims[3] : 1};
    if (g.down.to == g.down.from && g.across.to == g.across.from) g.down.ratio = g.across.ratio = 1;
    return g;
  }

  Dims OutDims(Context& ctx) const {
    const ResizeGeometry g = Measure(ctx);
    return ctx.DimsOf(x).With(first_axis, g.down.to).With(first_axis + 1, g.across.to);
  }
};

struct Nearest : NearestBase {
  explicit Nearest(const OpDesc* desc) : NearestBase(desc, 0) {}
  OutputSlot out = Output("Out", "The resized images, with X's LoD.");

  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out, OutDims(ctx)); }

  template <class T>
  void Compute(Context& ctx) const {
    const ResizeGeometry g = Measure(ctx);
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEach(
        ctx.device(), g.Cells() * g.depth, LODFLOW_LAMBDA(int64_t i) {
          result[i] = in[g.Source(i / g.depth) * g.depth + i % g.depth];
        });
  }
};

struct NearestGrad : NearestBase {
  explicit NearestGrad(const OpDesc* desc) : NearestBase(desc, kShapeOnly) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), OutDims(ctx));
    ctx.ShareShape(x, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const ResizeGeometry g = Measure(ctx);
    int64_t* sources = ctx.Scratch<int64_t>(g.Cells());
    ForEach(
        ctx.device(), g.Cells(), LODFLOW_LAMBDA(int64_t cell) { sources[cell] = g.Source(cell); });
    ctx.device().AddRows({kTypeOf<T>, sources, ctx.Read<T>(dout), g.Cells(), g.depth,
                          g.planes * g.down.from * g.across.from, -1},
                         ctx.WriteZeros<T>(dx));
  }
};

LODFLOW_OPERATOR(nearest_interp_v2, Nearest, PlainGradient,
                 "Resizes images, giving each cell the value of the nearest old one.");
LODFLOW_KERNELS(nearest_interp_v2, Nearest, LODFLOW_NUMBER_TYPES);
LODFLOW_GRADIENT(nearest_interp_v2, NearestGrad, float, double);

}  // namespace
}  // namespace lodflow
