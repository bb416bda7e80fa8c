#include "framework/registry.h"
#include "operators/common/paddle2.h"
#include "operators/nn/window.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

// The windows along one axis. Adaptive ones share out the cells, and may overlap by one.
struct Bins {
  Slide slide;
  bool adaptive;

  // The part of `total` that item `i` of `count` touches.
  LODFLOW_DEVICE static Range Share(int64_t i, int64_t count, int64_t total) {
    return {i * total / count, ((i + 1) * total + count - 1) / count};
  }
  LODFLOW_DEVICE Range CellsOf(int64_t stop) const {
    if (adaptive) return Share(stop, slide.stops, slide.size);
    const int64_t begin = Max<int64_t>(slide.Start(stop), 0);
    return {begin, Max(begin, Min(slide.Start(stop) + slide.kernel, slide.size))};
  }
  LODFLOW_DEVICE int64_t PaddedCellsOf(int64_t stop) const {
    return Max<int64_t>(Min(slide.kernel, slide.size - slide.Start(0) - slide.Start(stop)), 1);
  }
  LODFLOW_DEVICE Range StopsOver(int64_t cell) const {
    return adaptive ? Share(cell, slide.size, slide.stops) : lodflow::StopsOver(slide, cell);
  }
};

struct PoolGeometry {
  Images in;
  Images out;
  Bins down;
  Bins across;
  bool counts_padding;
  // From Paddle 2.0 on, no more padding counts at the end than there is at the start.
  bool limits_padding;

  LODFLOW_DEVICE int64_t Divisor(int64_t y, int64_t x) const {
    if (counts_padding && !limits_padding) return down.slide.kernel * across.slide.kernel;
    if (counts_padding) return down.PaddedCellsOf(y) * across.PaddedCellsOf(x);
    const Range rows = down.CellsOf(y);
    const Range columns = across.CellsOf(x);
    return Max<int64_t>((rows.end - rows.begin) * (columns.end - columns.begin), 1);
  }

  // Calls `visit(position in the input)` for each cell of a window.
  template <class Visit>
  LODFLOW_DEVICE void ForWindow(int64_t image, int64_t channel, int64_t y, int64_t x,
                                const Visit& visit) const {
    const Range rows = down.CellsOf(y);
    const Range columns = across.CellsOf(x);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        visit(in.At(image, channel, row, column));
      }
    }
  }

  // The position of a window's first maximum or last NaN, or -1 if it has only padding.
  template <class T>
  LODFLOW_DEVICE int64_t Largest(const T* values, int64_t image, int64_t channel, int64_t y,
                                 int64_t x) const {
    int64_t best = -1;
    ForWindow(image, channel, y, x, [&](int64_t i) {
      if (best < 0 || values[i] > values[best] || values[i] != values[i]) best = i;
    });
    return best;
  }
};

template <class Body>
struct CellBody {
  Images images;
  Body body;

  LODFLOW_DEVICE void operator()(int64_t line, int64_t first, int width) const {
    const int64_t plane = line / images.height;
    for (int64_t x = first; x < first + width; ++x) {
      body(plane / images.channels, plane % images.channels, line % images.height, x);
    }
  }
};

// Calls `body(image, channel, y, x)` for each cell.
template <class Body>
void ForEachCell(DeviceContext& device, const Images& images, int64_t cost, const Body& body) {
  ForEachStrip(device, images.count * images.channels * images.height, images.width, cost,
               CellBody<Body>{images, body});
}

struct PoolBase : Operator {
  explicit PoolBase(const OpDesc* desc) : Operator(desc) {
    if (desc != nullptr && !global) CheckWindowSizes("ksize", ksize, 2, 1);
  }
  InputSlot x = Input("X", "Images, [count, channels, height, width].");
  bool max = Choice("pooling_type", {"max", "avg"}, "Max ignores padding.") == 0;
  std::vector<int64_t> ksize =
      RequiredAttr<std::vector<int64_t>>("ksize", "The height and width of the window.");
  Window window{*this};
  bool global = Attr("global_pooling", false, "Whether the window is the whole image.");
  bool adaptive = Attr("adaptive", false, "Whether ksize is the size of the result instead.");
  bool round_up = Attr("ceil_mode", false, "Whether the last window may stick out.");
  bool exclusive = Attr("exclusive", true, "Whether an average counts only real cells.");
  int version = PaddleVersion(*this);

  Bins BinsOn(int axis, int64_t size) const {
    if (!global && !adaptive) return {window.SlideOn(axis, size, ksize[axis], 1, round_up), false};
    const int64_t stops = global ? 1 : ksize[axis];
    return {{.size = size, .kernel = size / stops + 1, .stops = stops}, true};
  }

  Dims OutDims(const PoolGeometry& g) const {
    return window.DimsOf(g.in.count, g.in.channels, g.down.slide.stops, g.across.slide.stops);
  }

  PoolGeometry Measure(Context& ctx) const {
    const Images in = window.ImagesOf(ctx.DimsOf(x));
    PoolGeometry g = {in,
                      in,
                      BinsOn(0, in.height),
                      BinsOn(1, in.width),
                      !exclusive && !global && !adaptive,
                      version >= kPaddle20};
    g.out = window.ImagesOf(OutDims(g));
    return g;
  }

  static int64_t WindowCells(const PoolGeometry& g) {
    return std::min(g.down.slide.kernel, g.in.height) * std::min(g.across.slide.kernel, g.in.width);
  }
};

struct Pool : PoolBase {
  using PoolBase::PoolBase;
  OutputSlot out = Output("Out", "A cell for each window, with X's LoD. Only padding gives 0.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}); }

  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out, OutDims(Measure(ctx))); }

  template <class T>
  void Compute(Context& ctx) const {
    const PoolGeometry g = Measure(ctx);
    const bool largest = max;
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEachCell(
        ctx.device(), g.out, WindowCells(g),
        LODFLOW_LAMBDA(int64_t image, int64_t channel, int64_t oy, int64_t ox) {
          double value = 0;
          if (largest) {
            const int64_t best = g.Largest(in, image, channel, oy, ox);
            if (best >= 0) value = in[best];
          } else {
            g.ForWindow(image, channel, oy, ox, [&](int64_t i) { value += in[i]; });
            value /= static_cast<double>(g.Divisor(oy, ox));
          }
          result[g.out.At(image, channel, oy, ox)] = static_cast<T>(value);
        });
  }
};

struct PoolWithIndex : Pool {
  using Pool::Pool;
  OutputSlot mask =
      Output("Mask", "int32: y × width + x of each maximum, or -1 for only padding.", kOptional);

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(max, "pooling_type must be max");
    const Dims dims = OutDims(Measure(ctx));
    ctx.SetShape(out, ctx.TypeOf(x), dims);
    ctx.SetShape(mask, DataType::kInt32, dims);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const PoolGeometry g = Measure(ctx);
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    int32_t* cells = ctx.Write<int32_t>(mask);
    ForEachCell(
        ctx.device(), g.out, WindowCells(g),
        LODFLOW_LAMBDA(int64_t image, int64_t channel, int64_t oy, int64_t ox) {
          const int64_t best = g.Largest(in, image, channel, oy, ox);
          const int64_t i = g.out.At(image, channel, oy, ox);
          result[i] = best >= 0 ? in[best] : 0;
          if (cells == nullptr) return;
          cells[i] = best >= 0 ? (best - g.in.At(image, channel, 0, 0)) / g.in.cell_pitch : -1;
        });
  }
};

// Each cell collects from the windows over it, so the order of the sum is fixed.
struct PoolGrad : PoolBase {
  using PoolBase::PoolBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), OutDims(Measure(ctx)));
    ctx.ShareShape(x, din);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const PoolGeometry g = Measure(ctx);
    const bool largest = max;
    const T* in = ctx.Read<T>(x);
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.Write<T>(din);
    int64_t* winners = ctx.Scratch<int64_t>(max ? ctx.Input<Tensor>(dout).numel() : 0);
    if (max) {
      ForEachCell(
          ctx.device(), g.out, WindowCells(g),
          LODFLOW_LAMBDA(int64_t image, int64_t channel, int64_t oy, int64_t ox) {
            winners[g.out.At(image, channel, oy, ox)] = g.Largest(in, image, channel, oy, ox);
          });
    }
    ForEachCell(
        ctx.device(), g.in, 16,
        LODFLOW_LAMBDA(int64_t image, int64_t channel, int64_t row, int64_t column) {
          const int64_t cell = g.in.At(image, channel, row, column);
          const Range ys = g.down.StopsOver(row);
          const Range xs = g.across.StopsOver(column);
          T sum = 0;
          for (int64_t oy = ys.begin; oy < ys.end; ++oy) {
            for (int64_t ox = xs.begin; ox < xs.end; ++ox) {
              const int64_t i = g.out.At(image, channel, oy, ox);
              if (!largest) sum += dy[i] / g.Divisor(oy, ox);
              if (largest && winners[i] == cell) sum += dy[i];
            }
          }
          dx[cell] = sum;
        });
  }
};

LODFLOW_DIFFERENTIABLE(
    pool2d, Pool, PoolGrad,
    "The maximum or average of each window of an image. The gradient of a maximum "
    "goes to the first one.");
LODFLOW_DIFFERENTIABLE(max_pool2d_with_index, PoolWithIndex, PoolGrad,
                       "A pool2d of maxima that also says where they are, and keeps no LoD.");

}  // namespace
}  // namespace lodflow
