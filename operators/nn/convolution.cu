// Convolution as a GEMM of the filters and the im2col matrix. That matrix has a row for each weight
// of a filter, [channel, ky, kx], and a column for each result, [image, y, x].
// float32 with its channels first has faster kernels on the CPU, in platform/cpu/convolution.h.
#include "framework/registry.h"
#include "operators/common/axis_loops.h"
#include "operators/common/box_copy.h"
#include "operators/nn/conv.h"

namespace lodflow {
namespace {

struct Geometry : ConvGeometry {
  int64_t Stops() const { return out.height * out.width; }
  int64_t Im2ColRows() const { return in.channels * down.kernel * across.kernel; }

  // The im2col matrix is far larger than the images, so it is made for only a few at a time.
  int64_t ImagesAtOnce() const {
    constexpr int64_t kElements = int64_t{1} << (kOnGpu ? 26 : 20);
    const int64_t each = Dims{Im2ColRows() + out.channels, Stops()}.Product();
    return std::max<int64_t>(1, std::min(in.count, kElements / std::max<int64_t>(each, 1)));
  }

  // From the product's [filter, image, y, x] to the layout of the result.
  Box ToResult(int64_t images) const {
    Box box;
    box.Add({out.channels, images * Stops(), out.channel_pitch});
    box.Add({images, Stops(), out.image_pitch});
    box.Add({Stops(), 1, out.cell_pitch});
    return box;
  }

  // The same product for each group, whose matrices lie one after another.
  Product Grouped(Product product) const {
    product.batch = {groups, product.m * product.k, product.k * product.n, product.m * product.n};
    return product;
  }
};

template <class T>
void Im2Col(DeviceContext& device, const Geometry& g, int64_t images, const T* x, T* im2col) {
  ForEachStrip(
      device, g.Im2ColRows() * images * g.out.height, g.out.width, 2,
      LODFLOW_LAMBDA(int64_t line, int64_t first, int width) {
        const int64_t image = line / g.out.height % images;
        const int64_t weight = line / g.out.height / images;
        const int64_t kx = weight % g.across.kernel;
        const int64_t ky = weight / g.across.kernel % g.down.kernel;
        const int64_t channel = weight / g.across.kernel / g.down.kernel;
        const int64_t row = g.down.Start(line % g.out.height) + ky * g.down.dilation;
        for (int64_t stop = first; stop < first + width; ++stop) {
          const int64_t column = g.across.Start(stop) + kx * g.across.dilation;
          const bool inside = row >= 0 && row < g.in.height && column >= 0 && column < g.in.width;
          im2col[line * g.out.width + stop] = inside ? x[g.in.At(image, channel, row, column)] : 0;
        }
      });
}

// The gradient of Im2Col. Each cell collects its own sum, so the order is fixed.
template <class T>
void Col2Im(DeviceContext& device, const Geometry& g, int64_t images, const T* im2col, T* x) {
  ForEachStrip(
      device, images * g.in.channels * g.in.height, g.in.width, g.down.kernel * g.across.kernel,
      LODFLOW_LAMBDA(int64_t line, int64_t first, int width) {
        const int64_t row = line % g.in.height;
        const int64_t channel = line / g.in.height % g.in.channels;
        const int64_t image = line / g.in.height / g.in.channels;
        const Range ys = StopsOver(g.down, row);
        // The weight that meets `cell` at a stop, or -1 if the dilation skips it.
        const auto weight_at = [](const Slide& slide, int64_t stop, int64_t cell) -> int64_t {
          const int64_t offset = cell - slide.Start(stop);
          if (slide.dilation == 1) return offset;
          return offset % slide.dilation == 0 ? offset / slide.dilation : -1;
        };
        for (int64_t column = first; column < first + width; ++column) {
          const Range xs = StopsOver(g.across, column);
          T sum = 0;
          for (int64_t oy = ys.begin; oy < ys.end; ++oy) {
            const int64_t ky = weight_at(g.down, oy, row);
            for (int64_t ox = xs.begin; ky >= 0 && ox < xs.end; ++ox) {
              const int64_t kx = weight_at(g.across, ox, column);
              if (kx < 0) continue;
              const int64_t weight = (channel * g.down.kernel + ky) * g.across.kernel + kx;
              sum += im2col[((weight * images + image) * g.out.height + oy) * g.out.width + ox];
            }
          }
          x[g.in.At(image, channel, row, column)] = sum;
        }
      });
}

template <int kAxes>
struct Conv : ConvForward {
  explicit Conv(const OpDesc* desc) : ConvForward(desc, kAxes) {}

  template <class T>
  void Compute(Context& ctx) const {
    if (!kOnGpu && HasFastKernel(ctx)) return RunFastKernel(ctx, nullptr);
    const Geometry g = {Measure(ctx)};
    const int64_t most = g.ImagesAtOnce();
    T* im2col = ctx.Scratch<T>(g.Im2ColRows() * most * g.Stops());
    T* products = ctx.Scratch<T>(g.out.channels * most * g.Stops());
    T* y = ctx.Write<T>(output);
    for (int64_t first = 0; first < g.in.count; first += most) {
      const int64_t images = std::min(most, g.in.count - first);
      Im2Col(ctx.device(), g, images, ctx.Read<T>(input) + first * g.in.image_pitch, im2col);
      ctx.device().Multiply(g.Grouped({kTypeOf<T>, g.out.channels / groups, images * g.Stops(),
                                       g.Im2ColRows() / groups, ctx.Read<T>(filter), false, im2col,
                                       false, products}));
      CopyBox(ctx.device(), g.ToResult(images), products, y + first * g.out.image_pitch);
    }
    if (const T* offsets = ctx.ReadIfAny<T>(bias)) {
      ForEachAlong(
          ctx.device(), AroundChannels(ctx.Output<Tensor>(output)->dims()),
          LODFLOW_LAMBDA(int64_t i, int64_t channel) { y[i] += offsets[channel]; });
    }
  }
};

template <int kAxes>
struct ConvGrad : ConvBase {
  explicit ConvGrad(const OpDesc* desc) : ConvBase(desc, kAxes) {}
  InputSlot dout = Input("Output@GRAD", "The gradient of Output.");
  OutputSlot dinput = Output("Input@GRAD", "The gradient of Input.", kOptional);
  OutputSlot dfilter = Output("Filter@GRAD", "The gradient of Filter.", kOptional);
  OutputSlot dbias = Output("Bias@GRAD", "The gradient of Bias.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(input), OutDims(ctx, Measure(ctx)));
    ctx.ShareShape(input, dinput);
    ctx.ShareShape(filter, dfilter);
    ctx.SetShape(dbias, ctx.TypeOf(input), Dims{ctx.DimsOf(filter)[0]});
  }

  template <class T>
  void Compute(Context& ctx) const {
    if (ctx.Wants(dbias))
      SumAround(ctx, ctx.Read<T>(dout), AroundChannels(ctx.DimsOf(dout)), 1, ctx.Write<T>(dbias));
    const Geometry g = {Measure(ctx)};
    const int64_t most = g.ImagesAtOnce();
    const int64_t filters = g.out.channels / groups;
    const int64_t weights = g.Im2ColRows() / groups;
    T* im2col = ctx.Scratch<T>(g.Im2ColRows() * most * g.Stops());
    T* dy = ctx.Scratch<T>(g.out.channels * most * g.Stops());
    T* dx = ctx.Write<T>(dinput);
    T* df = ctx.WriteZeros<T>(dfilter);
    for (int64_t first = 0; first < g.in.count; first += most) {
      const int64_t images = std::min(most, g.in.count - first);
      const int64_t columns = images * g.Stops();
      CopyBox(ctx.device(), g.ToResult(images).Reversed(),
              ctx.Read<T>(dout) + first * g.out.image_pitch, dy);
      if (df != nullptr) {
        Im2Col(ctx.device(), g, images, ctx.Read<T>(input) + first * g.in.image_pitch, im2col);
        Product product =
            g.Grouped({kTypeOf<T>, filters, weights, columns, dy, false, im2col, true, df});
        product.accumulate = true;
        ctx.device().Multiply(product);
      }
      if (dx != nullptr) {
        ctx.device().Multiply(g.Grouped(
            {kTypeOf<T>, weights, columns, filters, ctx.Read<T>(filter), true, dy, false, im2col}));
        Col2Im(ctx.device(), g, images, im2col, dx + first * g.in.image_pitch);
      }
    }
  }
};

LODFLOW_DIFFERENTIABLE(
    conv2d, Conv<2>, ConvGrad<2>,
    "Slides filters over images, which are padded with zeros. A filter is not flipped.");
LODFLOW_DIFFERENTIABLE(depthwise_conv2d, Conv<2>, ConvGrad<2>,
                       "Fluid's name for a conv2d with a group for each channel.");
LODFLOW_DIFFERENTIABLE(conv1d, Conv<1>, ConvGrad<1>,
                       "A conv2d with no axis for the height, in the images or in the filters.");

}  // namespace
}  // namespace lodflow
