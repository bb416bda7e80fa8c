#include "platform/cpu/norms.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "platform/cpu/lines.h"
#include "platform/memory/allocator.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/norms.cc"
#include <hwy/foreach_target.h>

#include "platform/cpu/simd_lines.h"
#include "platform/cpu/simd_powers.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace {

using Limits = std::numeric_limits<float>;

// Σ (x - center)², for a line whose squares do not fit in floats.
HWY_NOINLINE double WideSquares(const float* x, int64_t count, int64_t stride, double center) {
  double sum = 0;
  for (int64_t j = 0; j < count; ++j) sum += (x[j * stride] - center) * (x[j * stride] - center);
  return sum;
}

HWY_FLATTEN void NormalizeParts(const float* x, float epsilon, float* y, float* norms,
                                AxisSplit axis, int64_t begin, int64_t end) {
  ForEachLines(axis, begin, end, [&](const auto lines, int64_t index) HWY_ATTR {
    const auto squares = lines.Sum([&](At at) HWY_ATTR { return Square(at.Load(x)); });
    const auto length = PerLine(lines, [&](int k) HWY_ATTR {
      const float sum = squares.lines[k] + epsilon;
      if (sum >= Limits::min() / Limits::epsilon() && sum <= Limits::max()) return std::sqrt(sum);
      const double wide = WideSquares(x + lines.first + k, lines.count, lines.stride, 0);
      return static_cast<float>(std::sqrt(wide + epsilon));
    });
    lines.ForEach([&](At at) HWY_ATTR { at.Store(hn::Div(at.Load(x), length[at]), y); });
    Write(lines, length, norms, index);
  });
}

HWY_FLATTEN void NormalizeGradParts(const float* x, const float* norms, const float* dy, float* dx,
                                    AxisSplit axis, int64_t begin, int64_t end) {
  ForEachLines(axis, begin, end, [&](const auto lines, int64_t index) HWY_ATTR {
    const auto inverse = PerLine(lines, [&](int k) HWY_ATTR { return 1 / norms[index + k]; });
    const auto y = [&](At at) HWY_ATTR { return hn::Mul(at.Load(x), inverse[at]); };
    const auto along = lines.Sum([&](At at) HWY_ATTR { return MulNoNan(at.Load(dy), y(at)); });
    lines.ForEach([&](At at) HWY_ATTR {
      at.Store(MulNoNan(hn::Sub(at.Load(dy), MulNoNan(along[at], y(at))), inverse[at]), dx);
    });
  });
}

// Out of line, since it is long and the usual orders do not need it.
HWY_NOINLINE V AnyPower(V x, float p) { return VectorPow(x, Splat(p)); }

HWY_INLINE V Power(V x, float p) {
  if (p == 2) return Square(x);
  return p == 3 ? hn::Mul(Square(x), x) : AnyPower(x, p);
}

HWY_FLATTEN void PNormParts(const float* x, float p, float* y, AxisSplit axis, int64_t begin,
                            int64_t end) {
  ForEachLines(axis, begin, end, [&](const auto lines, int64_t index) HWY_ATTR {
    const auto size = [&](At at) HWY_ATTR { return hn::Abs(at.Load(x)); };
    const auto sum = p == 1   ? lines.Sum(size)
                     : p == 2 ? lines.Sum([&](At at) HWY_ATTR { return Square(at.Load(x)); })
                              : lines.Sum([&](At at) HWY_ATTR { return Power(size(at), p); });
    for (int k = 0; k < lines.width; ++k) {
      const float total = sum.lines[k];
      y[index + k] = p == 1 ? total : (p == 2 ? std::sqrt(total) : std::pow(total, 1 / p));
    }
  });
}

HWY_FLATTEN void PNormGradParts(const float* x, float p, const float* y, const float* dy, float* dx,
                                AxisSplit axis, int64_t begin, int64_t end) {
  ForEachLines(axis, begin, end, [&](const auto lines, int64_t index) HWY_ATTR {
    const auto norm = Read(lines, y + index);
    const auto scale = Read(lines, dy + index);
    lines.ForEach([&](At at) HWY_ATTR {
      const V value = at.Load(x);
      V slope = p == 1 ? Splat(1) : hn::Div(hn::Abs(value), norm[at]);
      if (p != 1 && p != 2) slope = Power(slope, p - 1);
      const auto flat = hn::Or(hn::Eq(value, Splat(0)), hn::Eq(norm[at], Splat(0)));
      at.Store(MulNoNan(scale[at], hn::IfThenZeroElse(flat, hn::CopySign(slope, value))), dx);
    });
  });
}

// 1 / √(variance + ε). This fits in a float even if the variance does not.
HWY_INLINE float FactorOf(const float* row, int64_t width, float mean, float variance,
                          float epsilon) {
  if (variance <= Limits::max()) return 1 / std::sqrt(variance + epsilon);
  return static_cast<float>(std::sqrt(width / WideSquares(row, width, 1, mean)));
}

// Rows go in groups, one pass at a time. Each pass of a narrow row is mostly a wait for its sum,
// and so the waits overlap.
constexpr int64_t kGroupFloats = 1024;
constexpr int64_t kGroupRows = 16;

HWY_INLINE int64_t RowsInGroup(int64_t width) {
  return std::clamp<int64_t>(kGroupFloats / std::max<int64_t>(width, 1), 1, kGroupRows);
}

HWY_FLATTEN void LayerNormRows(LayerNormInputs in, const float* offset, float* y, float* means,
                               float* variances, int64_t begin, int64_t end) {
  const Row row = {0, in.width};
  const auto width = static_cast<float>(in.width);
  for (const int64_t group = RowsInGroup(in.width); begin < end; begin += group) {
    const int64_t rows = std::min(group, end - begin);
    float centers[kGroupRows];
    float factors[kGroupRows];
    for (int64_t i = 0; i < rows; ++i) {
      const float* x = in.x + (begin + i) * in.width;
      // Measured from one of the values, the mean of a constant row is exact.
      const float origin = in.width > 0 ? x[0] : 0;
      const auto sum = row.Sum([&](At at) HWY_ATTR { return hn::Sub(at.Load(x), Splat(origin)); });
      centers[i] = origin + sum.lines[0] / width;
      if (means != nullptr) means[begin + i] = centers[i];
    }
    for (int64_t i = 0; i < rows; ++i) {
      const float* x = in.x + (begin + i) * in.width;
      const V center = Splat(centers[i]);
      const auto sum = row.Sum([&](At at) HWY_ATTR { return Square(hn::Sub(at.Load(x), center)); });
      const float spread = sum.lines[0] / width;
      factors[i] = FactorOf(x, in.width, centers[i], spread, in.epsilon);
      if (variances != nullptr) variances[begin + i] = spread;
    }
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t first = (begin + i) * in.width;
      const V center = Splat(centers[i]);
      const V factor = Splat(factors[i]);
      row.ForEach([&](At at) HWY_ATTR {
        const V n = hn::Mul(hn::Sub(at.Load(in.x + first), center), factor);
        at.Store(hn::MulAdd(n, in.gain != nullptr ? at.Load(in.gain) : Splat(1),
                            offset != nullptr ? at.Load(offset) : Splat(0)),
                 y + first);
      });
    }
  }
}

// Sets `dgain` and `doffset` to their sums over these rows.
HWY_FLATTEN void LayerNormGradRows(LayerNormInputs in, const float* means, const float* variances,
                                   const float* all_dy, float* dx, float* dgain, float* doffset,
                                   int64_t begin, int64_t end) {
  const Row row = {0, in.width};
  const auto width = static_cast<float>(in.width);
  std::fill_n(dgain, in.width, 0);
  std::fill_n(doffset, in.width, 0);
  for (int64_t i = begin; i < end; ++i) {
    const float* x = in.x + i * in.width;
    const float* dy = all_dy + i * in.width;
    const V center = Splat(means[i]);
    const V factor = Splat(FactorOf(x, in.width, means[i], variances[i], in.epsilon));
    const auto n = [&](At at) HWY_ATTR { return hn::Mul(hn::Sub(at.Load(x), center), factor); };
    const auto dn = [&](At at) HWY_ATTR {
      return in.gain != nullptr ? hn::Mul(at.Load(dy), at.Load(in.gain)) : at.Load(dy);
    };
    const V shift = Splat(row.Sum(dn).lines[0] / width);
    const V tilt =
        Splat(row.Sum([&](At at) HWY_ATTR { return MulNoNan(dn(at), n(at)); }).lines[0] / width);
    row.ForEach([&](At at) HWY_ATTR {
      const V normal = n(at);
      const V given = at.Load(dy);
      const V centered = hn::Sub(hn::Sub(dn(at), shift), MulNoNan(tilt, normal));
      at.Store(MulNoNan(centered, factor), dx + i * in.width);
      at.Store(hn::Add(at.Load(dgain), MulNoNan(given, normal)), dgain);
      at.Store(hn::Add(at.Load(doffset), given), doffset);
    });
  }
}

}  // namespace
}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(NormalizeParts);
HWY_EXPORT(NormalizeGradParts);
HWY_EXPORT(PNormParts);
HWY_EXPORT(PNormGradParts);
HWY_EXPORT(LayerNormRows);
HWY_EXPORT(LayerNormGradRows);

void Normalize(int threads, AxisSplit axis, const float* x, float epsilon, float* y, float* norms) {
  ForEachPart(threads, axis, HWY_DYNAMIC_DISPATCH(NormalizeParts), x, epsilon, y, norms);
}

void NormalizeGrad(int threads, AxisSplit axis, const float* x, const float* norms, const float* dy,
                   float* dx) {
  ForEachPart(threads, axis, HWY_DYNAMIC_DISPATCH(NormalizeGradParts), x, norms, dy, dx);
}

void PNorm(int threads, AxisSplit axis, const float* x, float p, float* y) {
  ForEachPart(threads, axis, HWY_DYNAMIC_DISPATCH(PNormParts), x, p, y);
}

void PNormGrad(int threads, AxisSplit axis, const float* x, float p, const float* y,
               const float* dy, float* dx) {
  ForEachPart(threads, axis, HWY_DYNAMIC_DISPATCH(PNormGradParts), x, p, y, dy, dx);
}

void LayerNorm(int threads, const LayerNormInputs& in, const float* offset, float* y, float* means,
               float* variances) {
  ParallelFor(threads, in.rows, in.width * 2, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(LayerNormRows)(in, offset, y, means, variances, begin, end);
  });
}

void LayerNormGrad(DeviceContext& device, const LayerNormInputs& in, const float* means,
                   const float* variances, const float* dy, float* dx, float* dgain,
                   float* doffset) {
  // Each block of rows has its own column sums, so that their order does not depend on the threads.
  const int64_t height = std::clamp<int64_t>(in.rows / 32, 1, 64);
  const int64_t blocks = (in.rows + height - 1) / height;
  const Buffer memory = device.allocator().Allocate(2 * blocks * in.width * sizeof(float));
  auto* gains = memory.data<float>();
  float* offsets = gains + blocks * in.width;
  ParallelFor(device.threads, blocks, height * in.width * 4, [&](int64_t begin, int64_t end) {
    const auto run = &HWY_DYNAMIC_DISPATCH(LayerNormGradRows);
    for (int64_t i = begin; i < end; ++i) {
      run(in, means, variances, dy, dx, gains + i * in.width, offsets + i * in.width, i * height,
          std::min((i + 1) * height, in.rows));
    }
  });
  const AxisSplit sums = {1, blocks, in.width};
  if (dgain != nullptr) device.SumAxis(DataType::kFloat32, gains, sums, 1, dgain);
  if (doffset != nullptr) device.SumAxis(DataType::kFloat32, offsets, sums, 1, doffset);
}

}  // namespace lodflow::simd
#endif
