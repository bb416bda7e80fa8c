// A pool along one axis. One over several axes is one of these for each.
#include <limits>

#include "framework/registry.h"
#include "operators/nn/window.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

template <class T, bool kLargest>
struct AxisPool {
  static constexpr T kOfNone = kLargest ? -std::numeric_limits<T>::infinity() : T(0);

  LODFLOW_DEVICE static T Combine(T a, T b) {
    const T larger = a > b ? a : b;  // Two selections, and no branch.
    return kLargest ? (a != a ? a : larger) : a + b;
  }

  // The cells of a window that lie in [low, high).
  LODFLOW_DEVICE Range TapsIn(int64_t stop, int64_t low, int64_t high) const {
    const int64_t start = slide.Start(stop), step = slide.dilation;
    if (start >= low && start + slide.Span() < high) return {0, slide.kernel};
    const int64_t begin = start < low ? (low - start + step - 1) / step : 0;
    return {begin, Max(begin, Min(slide.kernel, (high - start + step - 1) / step))};
  }

  LODFLOW_DEVICE T Finished(T value, int64_t stop) const {
    if (kLargest) return value;
    const Range taps = TapsIn(stop, counted.begin, counted.end);
    return value / Max<int64_t>(taps.end - taps.begin, 1);
  }

  // For some columns of the axes that follow.
  LODFLOW_DEVICE void AtStop(int64_t outer, int64_t stop, int64_t first, int width) const {
    T values[kStripWidth];
    for (int j = 0; j < width; ++j) values[j] = kOfNone;
    const Range taps = TapsIn(stop, 0, slide.size);
    for (int64_t k = taps.begin; k < taps.end; ++k) {
      const T* row =
          in + (outer * slide.size + slide.Start(stop) + k * slide.dilation) * inner + first;
      for (int j = 0; j < width; ++j) values[j] = Combine(values[j], row[j]);
    }
    T* result = out + (outer * slide.stops + stop) * inner + first;
    for (int j = 0; j < width; ++j) result[j] = Finished(values[j], stop);
  }

  // Windows of a fixed size that follow each other, which the compiler can vectorise.
  template <int kCells>
  LODFLOW_DEVICE static void Tiled(const T* __restrict cells, int width, T* __restrict results) {
    for (int64_t j = 0; j < width; ++j) {
      T value = cells[j * kCells];
      for (int k = 1; k < kCells; ++k) value = Combine(value, cells[j * kCells + k]);
      results[j] = kLargest ? value : value / kCells;
    }
  }

  // Windows along the last axis that meet no padding, side by side.
  LODFLOW_DEVICE void Inside(const T* cells, int width, T* results) const {
    T values[kStripWidth];
    for (int j = 0; j < width; ++j) values[j] = kOfNone;
    for (int64_t k = 0; k < slide.kernel; ++k, cells += slide.dilation) {
      for (int j = 0; j < width; ++j) values[j] = Combine(values[j], cells[j * slide.stride]);
    }
    for (int j = 0; j < width; ++j) results[j] = kLargest ? values[j] : values[j] / slide.kernel;
  }

  LODFLOW_DEVICE void operator()(int64_t item, int64_t first, int width) const {
    if (inner != 1) return AtStop(item / slide.stops, item % slide.stops, first, width);
    int64_t end = first + width;
    while (first < end && slide.Start(first) < 0) AtStop(item, first++, 0, 1);
    while (first < end && slide.Start(end - 1) + slide.Span() >= slide.size)
      AtStop(item, --end, 0, 1);
    if (first == end) return;
    width = static_cast<int>(end - first);
    const T* cells = in + item * slide.size + slide.Start(first);
    T* results = out + item * slide.stops + first;
    const bool tiled = slide.kernel == slide.stride && slide.dilation == 1;
    if (tiled && slide.kernel == 2) return Tiled<2>(cells, width, results);
    if (tiled && slide.kernel == 4) return Tiled<4>(cells, width, results);
    Inside(cells, width, results);
  }

  Slide slide;
  int64_t inner;
  Range counted;  // The cells that count in an average.
  const T* in;
  T* out;
};

struct Pool1d : Operator {
  explicit Pool1d(const OpDesc* desc) : Operator(desc) {
    CheckWindowSizes("ksize, stride and dilation", {ksize, stride, dilation}, 3, 1);
    CheckWindowSizes("paddings", paddings, 2, 0);
  }
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "A cell for each window. It keeps the LoD unless `axis` is 0.");
  int axis = Attr("axis", -1, "The axis along which the window moves.");
  bool max = Choice("pooling_type", {"max", "avg"}, "Max ignores padding.") == 0;
  int64_t ksize = Attr("ksize", int64_t{1}, "The cells in the window.");
  int64_t stride = Attr("stride", int64_t{1}, "Its step.");
  int64_t dilation = Attr("dilation", int64_t{1}, "The distance between its cells.");
  std::vector<int64_t> paddings =
      Attr("paddings", std::vector<int64_t>{0, 0}, "For the start and the end.");
  Padding::Algorithm algorithm = Padding::AlgorithmOf(*this);
  bool round_up = Attr("ceil_mode", false,
                       "Whether the last window may stick out, if it starts before the axis ends.");
  bool exclusive = Attr("exclusive", true, "Whether an average counts only real cells.");

  Slide SlideOf(Context& ctx) const {
    const int64_t size = ctx.DimsOf(x)[ctx.DimsOf(x).Axis(axis)];
    const Padding padding = {algorithm, paddings[0], paddings[1]};
    Slide slide = padding.SlideOver(size, ksize, stride, dilation, round_up);
    if (round_up && slide.stops > 0 && slide.Start(slide.stops - 1) >= size) --slide.stops;
    return slide;
  }

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(ctx.DimsOf(x).Axis(axis) != 0);
  }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    ctx.SetShape(out, ctx.TypeOf(x), dims.With(dims.Axis(axis), SlideOf(ctx).stops));
    if (dims.Axis(axis) != 0) ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    AxisSplit lines = ctx.DimsOf(x).Around(ctx.DimsOf(x).Axis(axis));
    Slide slide = SlideOf(ctx);
    // Lines that the windows tile exactly are as one.
    if (ksize == stride && dilation == 1 && slide.padding == 0 &&
        slide.size == slide.stops * stride) {
      slide.size *= lines.outer;
      slide.stops *= std::exchange(lines.outer, 1);
    }
    const int64_t after = algorithm == Padding::kExplicit ? paddings[1]
                          : algorithm == Padding::kValid  ? 0
                                                          : slide.Span();
    const Range counted = {exclusive ? 0 : -slide.padding, slide.size + (exclusive ? 0 : after)};
    const bool last = lines.inner == 1;
    const auto run = [&](const auto& pool) {
      ForEachStrip(ctx.device(), last ? lines.outer : lines.outer * slide.stops,
                   last ? slide.stops : lines.inner, std::min(ksize, slide.size), pool);
    };
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    max ? run(AxisPool<T, true>{slide, lines.inner, counted, in, result})
        : run(AxisPool<T, false>{slide, lines.inner, counted, in, result});
  }
};

LODFLOW_OPERATOR(pool1d, Pool1d, NotDifferentiable,
                 "The maximum or average of each window along an axis.");
LODFLOW_KERNELS(pool1d, Pool1d, float, double);

}  // namespace
}  // namespace lodflow
