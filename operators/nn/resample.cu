// Resizes one axis by interpolation, with the options of ONNX's Resize. The host works out which
// cells each result takes, and with which weights.
#include <cmath>

#include "framework/registry.h"
#include "operators/common/overrides.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct ResampleTap {
  int64_t cell;  // -1 stands for the value outside the region.
  double weight;
};

struct Resample : Operator {
  enum Mode { kNearest, kLinear, kCubic };
  enum Coordinates { kHalfPixel, kSymmetric, kPytorch, kCorners, kAsymmetric, kForNearest, kCrop };
  enum Rounding { kHalfDown, kHalfUp, kDown, kUp };

  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The result, with no LoD.");
  int axis = Attr("axis", -1, "The axis to resize.");
  Overridable<double> scale{*this, "scale", 0.0, "The factor; 0 is that of `size`.", "Scale"};
  Overridable<int64_t> size{*this, "size", -1, "The new size; -1 is that of `scale`.", "Size"};
  Overridable<double> start{*this, "start", 0.0, "Where a crop starts, from 0 to 1.", "Start"};
  Overridable<double> end{*this, "end", 1.0, "Where it ends.", "End"};
  int mode = Choice("mode", {"nearest", "linear", "cubic"}, "The interpolation.");
  int coordinates =
      Choice("coordinates",
             {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
              "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"},
             "Where a new cell lies among the old ones, as in ONNX.");
  int rounding = Choice("rounding", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"},
                        "Which cell is the nearest.");
  double cubic = Attr("cubic_coefficient", -0.75, "The `a` of Keys' cubic filter.");
  bool antialias = Attr("antialias", false, "Whether the filter widens when the axis shrinks.");
  bool exclude_outside =
      Attr("exclude_outside", false, "Whether cells past an end are left out, or repeat the end.");
  double outside = Attr("outside_value", 0.0, "The result where a crop leaves the axis.");

  int64_t OldSize(Context& ctx) const { return ctx.DimsOf(x)[ctx.DimsOf(x).Axis(axis)]; }

  int64_t NewSize(Context& ctx) const {
    if (!size.IsKnown(ctx) || size.Get(ctx) >= 0) return size.Get(ctx);
    if (!scale.IsKnown(ctx) || OldSize(ctx) == kUnknown) return kUnknown;
    // As in float32, where 10 × 0.7 is 7.
    const double scaled = static_cast<float>(scale.Get(ctx) * static_cast<double>(OldSize(ctx)));
    LODFLOW_CHECK(scale.Get(ctx) > 0 && scaled < 0x1p56, "cannot resize by the factor {}",
                  scale.Get(ctx));
    return scale.Get(ctx) == 1 ? OldSize(ctx) : static_cast<int64_t>(scaled);
  }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    LODFLOW_CHECK(OldSize(ctx) != 0 || NewSize(ctx) <= 0, "cannot resize an empty axis");
    ctx.SetShape(out, ctx.TypeOf(x), dims.With(dims.Axis(axis), NewSize(ctx)));
  }

  struct Mapping {
    double old_size, new_size, scale, start, end;
  };

  double Position(const Mapping& m, double i) const {
    const double centred = (i + 0.5) / m.scale - 0.5, last = m.old_size - 1;
    const double part = m.new_size > 1 ? i / (m.new_size - 1) : 0;
    if (coordinates == kSymmetric) return centred + (m.old_size - m.new_size / m.scale) / 2;
    if (coordinates == kPytorch) return m.new_size > 1 ? centred : 0;
    if (coordinates == kCorners) return m.new_size > 1 ? i * last / (m.new_size - 1) : 0;
    if (coordinates == kAsymmetric) return i / m.scale;
    if (coordinates == kForNearest) return (i + 0.5) / m.scale;
    if (coordinates == kHalfPixel) return centred;
    return last * (m.start + (m.end - m.start) * (m.new_size > 1 ? part : 0.5));
  }

  // Positions are rounded to float32 first, since a factor such as 0.6 is.
  double Nearest(float position) const {
    if (rounding == kHalfDown) return std::ceil(position - 0.5);
    if (rounding == kHalfUp) return std::floor(position + 0.5);
    return rounding == kDown ? std::floor(position) : std::ceil(position);
  }

  double Filter(double distance) const {
    if (mode == kLinear) return std::max(1 - distance, 0.0);
    if (distance <= 1) return ((cubic + 2) * distance - (cubic + 3)) * distance * distance + 1;
    return distance < 2 ? cubic * (((distance - 5) * distance + 8) * distance - 4) : 0;
  }

  // Equally many for each new cell.
  PooledVector<ResampleTap> Taps(const Mapping& m) const {
    const double narrowing = antialias ? std::min(m.scale, 1.0) : 1;
    const auto reach = static_cast<int64_t>(std::ceil(mode / narrowing));
    const auto clamped = [&](double cell) {
      return static_cast<int64_t>(std::clamp(cell, 0.0, m.old_size - 1));
    };
    PooledVector<ResampleTap> taps;
    for (int64_t i = 0; i < static_cast<int64_t>(m.new_size); ++i) {
      const double position = Position(m, static_cast<double>(i));
      LODFLOW_CHECK(std::isfinite(position), "the region is not finite");
      const size_t first = taps.size();
      double total = 0;
      if (mode == kNearest) taps.push_back({clamped(Nearest(position)), total = 1});
      for (int64_t k = 1 - reach; k <= reach; ++k) {
        const double cell = std::floor(position) + static_cast<double>(k);
        const bool left_out = exclude_outside && (cell < 0 || cell >= m.old_size);
        taps.push_back(
            {clamped(cell), left_out ? 0 : Filter(std::abs(cell - position) * narrowing)});
        total += taps.back().weight;
      }
      for (size_t k = first; k < taps.size(); ++k) taps[k].weight /= total;
      if (coordinates == kCrop && (position < 0 || position > m.old_size - 1))
        taps[first].cell = -1;
    }
    return taps;
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = ctx.DimsOf(x).Around(ctx.DimsOf(x).Axis(axis));
    const int64_t count = NewSize(ctx);
    Mapping m = {static_cast<double>(lines.count), static_cast<double>(count), scale.Get(ctx),
                 start.Get(ctx), end.Get(ctx)};
    if (m.scale == 0) m.scale = m.new_size / m.old_size;
    if (m.scale == 1 && count == lines.count && m.start == 0 && m.end == 1)
      return ctx.Share(ctx.Input<Tensor>(x), out);
    T* result = ctx.Write<T>(out);
    if (ctx.Output<Tensor>(out)->numel() == 0) return;
    LODFLOW_CHECK(m.scale * m.old_size >= 0.5, "cannot resize by the factor {}", m.scale);
    const PooledVector<ResampleTap> list = Taps(m);
    const ResampleTap* taps = ctx.Upload(list);
    const int64_t each = std::ssize(list) / count;
    const T beyond = static_cast<T>(outside);
    const T* in = ctx.Read<T>(x);
    const bool last = lines.inner == 1;
    ForEachStrip(
        ctx.device(), last ? lines.outer : lines.outer * count, last ? count : lines.inner, each,
        LODFLOW_LAMBDA(int64_t item, int64_t first, int width) {
          const T* line = in + (last ? item : item / count) * lines.count * lines.inner;
          const int64_t stop = item % count;
          for (int64_t j = first; j < first + width; ++j) {
            const ResampleTap* own = taps + (last ? j : stop) * each;
            T sum = own->cell < 0 ? beyond : T(0);
            for (int64_t k = 0; own->cell >= 0 && k < each; ++k) {
              const T value = line[own[k].cell * lines.inner + (last ? 0 : j)];
              if (own[k].weight != 0) sum += static_cast<T>(own[k].weight) * value;
            }
            result[item * (last ? count : lines.inner) + j] = sum;
          }
        });
  }
};

LODFLOW_OPERATOR(resample, Resample, NotDifferentiable, "Resizes one axis, by interpolation.");
LODFLOW_KERNELS(resample, Resample, float, double);

}  // namespace
}  // namespace lodflow
