#include "platform/cpu/softmax.h"

#include <algorithm>
#include <array>

#include "platform/cpu/lines.h"
#include "platform/expression.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/softmax.cc"
#include <hwy/foreach_target.h>

#include "platform/cpu/simd_lines.h"
#include "platform/cpu/simd_powers.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace {

// exp(x) for x ≤ 0. At -88 the scale is 0, so subnormal results are flushed, as a run's are.
HWY_INLINE V Probability(V x) {
  const Exponential e = ExponentialOf(hn::IfThenElse(hn::Lt(x, Splat(-88)), Splat(-88), x));
  return hn::MulAdd(e.scale, e.rest, e.scale);
}

// See Weighted in operators/nn/softmax.h.
HWY_INLINE V Weighted(V y, V dy) {
  return hn::IfThenZeroElse(hn::Or(hn::Eq(y, Splat(0)), hn::Eq(dy, Splat(0))), hn::Mul(y, dy));
}

// The position in the tensor of a class of line k, or -1 if it is ignored or out of range.
template <class Lines>
HWY_INLINE int64_t PlaceOfClass(const Lines& lines, int k, int64_t label, int64_t ignored) {
  const bool counts = label != ignored && label >= 0 && label < lines.count;
  return counts ? lines.first + label * lines.stride + k : -1;
}

// A NaN may be missed by the maximum, but reaches the whole line through the sum.
HWY_FLATTEN void SoftmaxParts(const float* x, Labels labels, float* y, float* losses,
                              AxisSplit axis, int64_t begin, int64_t end) {
  ForEachLines(axis, begin, end, [&](const auto lines, int64_t index) HWY_ATTR {
    const auto max = lines.Max(x);
    const auto sum = lines.Sum([&](At at) HWY_ATTR {
      const V power = Probability(hn::Sub(at.Load(x), max[at]));
      at.Store(power, y);
      return power;
    });
    const auto share = lines.Derive([&](At at) HWY_ATTR { return hn::Div(Splat(1), sum[at]); });
    lines.ForEach([&](At at) HWY_ATTR { at.Store(hn::Mul(at.Load(y), share[at]), y); });
    if (losses == nullptr) return;

    const auto log_sum = lines.Derive([&](At at) HWY_ATTR { return VectorLog(sum[at]); });
    if (labels.classes == nullptr) {
      const auto loss = lines.Sum([&](At at) HWY_ATTR {
        return MulNoNan(at.Load(labels.weights),
                        hn::Sub(log_sum[at], hn::Sub(at.Load(x), max[at])));
      });
      return Write(lines, loss, losses, index);
    }
    for (int k = 0; k < lines.width; ++k) {
      const int64_t hot = PlaceOfClass(lines, k, labels.classes[index + k], labels.ignored);
      losses[index + k] = hot < 0 ? 0 : log_sum.lines[k] - (x[hot] - max.lines[k]);
    }
  });
}

HWY_FLATTEN void SoftmaxGradParts(const float* y, const float* dy, float* dx, AxisSplit axis,
                                  int64_t begin, int64_t end) {
  ForEachLines(axis, begin, end, [&](const auto lines, int64_t) HWY_ATTR {
    const auto dot = lines.Sum([&](At at) HWY_ATTR { return Weighted(at.Load(y), at.Load(dy)); });
    lines.ForEach(
        [&](At at) HWY_ATTR { at.Store(Weighted(at.Load(y), hn::Sub(at.Load(dy), dot[at])), dx); });
  });
}

HWY_FLATTEN void LogSoftmaxParts(const float* x, float* y, AxisSplit axis, int64_t begin,
                                 int64_t end) {
  ForEachLines(axis, begin, end, [&](const auto lines, int64_t) HWY_ATTR {
    const auto max = lines.Max(x);
    // Beside a maximum's 1, small terms would be lost. So the two kinds are added apart.
    const auto smaller = lines.Sum([&](At at) HWY_ATTR {
      const V shifted = hn::Sub(at.Load(x), max[at]);
      return hn::IfThenZeroElse(hn::Eq(shifted, Splat(0)), Probability(shifted));
    });
    const auto ties = lines.Sum(
        [&](At at) HWY_ATTR { return hn::IfThenElseZero(hn::Eq(at.Load(x), max[at]), Splat(1)); });
    const auto log_sum = lines.Derive([&](At at) HWY_ATTR {
      return VectorLog1p(hn::Add(smaller[at], hn::Sub(ties[at], Splat(1))));
    });
    lines.ForEach(
        [&](At at) HWY_ATTR { at.Store(hn::Sub(hn::Sub(at.Load(x), max[at]), log_sum[at]), y); });
  });
}

HWY_FLATTEN void LogSoftmaxGradParts(const float* y, const float* dy, float* dx, AxisSplit axis,
                                     int64_t begin, int64_t end) {
  ForEachLines(axis, begin, end, [&](const auto lines, int64_t) HWY_ATTR {
    const auto sum = lines.Sum([&](At at) HWY_ATTR { return at.Load(dy); });
    lines.ForEach([&](At at) HWY_ATTR {
      at.Store(hn::Sub(at.Load(dy), Weighted(Probability(at.Load(y)), sum[at])), dx);
    });
  });
}

HWY_FLATTEN void SoftmaxLossGradParts(const float* y, Labels labels, const float* dloss, float* dx,
                                      AxisSplit axis, int64_t begin, int64_t end) {
  ForEachLines(axis, begin, end, [&](const auto lines, int64_t index) HWY_ATTR {
    if (labels.classes == nullptr) {
      const auto scale = Read(lines, dloss + index);
      const auto mass = lines.Sum([&](At at) HWY_ATTR { return at.Load(labels.weights); });
      lines.ForEach([&](At at) HWY_ATTR {
        const V slope = hn::Sub(MulNoNan(mass[at], at.Load(y)), at.Load(labels.weights));
        at.Store(MulNoNan(scale[at], slope), dx);
      });
      return;
    }
    const auto scale = PerLine(lines, [&](int k) HWY_ATTR {
      return labels.classes[index + k] == labels.ignored ? 0 : dloss[index + k];
    });
    lines.ForEach([&](At at) HWY_ATTR { at.Store(MulNoNan(scale[at], at.Load(y)), dx); });
    for (int k = 0; k < lines.width; ++k) {
      const int64_t hot = PlaceOfClass(lines, k, labels.classes[index + k], labels.ignored);
      if (hot >= 0) dx[hot] = MultiplyNoNan(scale.lines[k], y[hot] - 1);
    }
  });
}

}  // namespace
}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(SoftmaxParts);
HWY_EXPORT(SoftmaxGradParts);
HWY_EXPORT(LogSoftmaxParts);
HWY_EXPORT(LogSoftmaxGradParts);
HWY_EXPORT(SoftmaxLossGradParts);

namespace {

constexpr int64_t kShortLine = 24;
constexpr int64_t kLinesAtOnce = 64;

// Such lines would leave most lanes idle.
bool AreShort(AxisSplit axis) { return axis.count <= kShortLine && axis.inner < 8; }

// Copies short lines side by side, and calls `run(x, y, axis, first, lines)` on the copies, of
// which the first `lines` are lines from `first` on. The rest are zeros, so that the layout, and
// with it a line's bits, do not depend on the batch.
template <class Run>
void RunTransposed(int threads, AxisSplit axis, const float* x, float* y, const Run& run) {
  const int64_t total = axis.outer * axis.inner;
  ParallelFor(threads, total, axis.count * 4, [&](int64_t begin, int64_t end) {
    std::array<float, kShortLine * kLinesAtOnce> in;
    std::array<float, kShortLine * kLinesAtOnce> out;
    std::array<int64_t, kLinesAtOnce> starts;
    for (int64_t first = begin; first < end; first += kLinesAtOnce) {
      const int64_t lines = std::min(kLinesAtOnce, end - first);
      const int64_t width = (lines + 15) / 16 * 16;
      if (lines < width) std::fill_n(in.begin(), axis.count * width, 0);
      for (int64_t k = 0; k < lines; ++k) {
        const int64_t column = axis.inner == 1 ? 0 : (first + k) % axis.inner;
        starts[k] = (first + k - column) * axis.count + column;
      }
      for (int64_t j = 0; j < axis.count; ++j) {
        for (int64_t k = 0; k < lines; ++k) in[j * width + k] = x[starts[k] + j * axis.inner];
      }
      run(in.data(), out.data(), AxisSplit{1, axis.count, width}, first, lines);
      for (int64_t j = 0; j < axis.count; ++j) {
        for (int64_t k = 0; k < lines; ++k) y[starts[k] + j * axis.inner] = out[j * width + k];
      }
    }
  });
}

}  // namespace

void Softmax(int threads, AxisSplit axis, const float* x, float* y) {
  SoftmaxLoss(threads, axis, x, {}, y, nullptr);
}

void SoftmaxGrad(int threads, AxisSplit axis, const float* y, const float* dy, float* dx) {
  ForEachPart(threads, axis, HWY_DYNAMIC_DISPATCH(SoftmaxGradParts), y, dy, dx);
}

void LogSoftmax(int threads, AxisSplit axis, const float* x, float* y) {
  const auto run = &HWY_DYNAMIC_DISPATCH(LogSoftmaxParts);
  if (!AreShort(axis)) return ForEachPart(threads, axis, run, x, y);
  RunTransposed(threads, axis, x, y,
                [&](const float* in, float* out, AxisSplit strip, int64_t, int64_t) {
                  run(in, out, strip, 0, 1);
                });
}

void LogSoftmaxGrad(int threads, AxisSplit axis, const float* y, const float* dy, float* dx) {
  ForEachPart(threads, axis, HWY_DYNAMIC_DISPATCH(LogSoftmaxGradParts), y, dy, dx);
}

void SoftmaxLoss(int threads, AxisSplit axis, const float* x, const Labels& labels, float* y,
                 float* losses) {
  const auto run = &HWY_DYNAMIC_DISPATCH(SoftmaxParts);
  if (!AreShort(axis) || (losses != nullptr && labels.classes == nullptr)) {
    return ForEachPart(threads, axis, run, x, labels, y, losses);
  }
  const auto run_strip = [&](const float* in, float* out, AxisSplit strip, int64_t first,
                             int64_t lines) {
    if (losses == nullptr) return run(in, {}, out, nullptr, strip, 0, 1);
    std::array<int64_t, kLinesAtOnce> classes = {};
    std::array<float, kLinesAtOnce> found;
    std::copy_n(labels.classes + first, lines, classes.begin());
    run(in, {classes.data(), nullptr, labels.ignored}, out, found.data(), strip, 0, 1);
    std::copy_n(found.begin(), lines, losses + first);
  };
  RunTransposed(threads, axis, x, y, run_strip);
}

void SoftmaxLossGrad(int threads, AxisSplit axis, const float* y, const Labels& labels,
                     const float* dloss, float* dx) {
  ForEachPart(threads, axis, HWY_DYNAMIC_DISPATCH(SoftmaxLossGradParts), y, labels, dloss, dx);
}

}  // namespace lodflow::simd
#endif
