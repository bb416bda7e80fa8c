#include "platform/cpu/batch_norm.h"

#include <algorithm>

#include "platform/cpu/lines.h"
#include "platform/memory/allocator.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/batch_norm.cc"
#include <hwy/foreach_target.h>

#include "platform/cpu/simd_lines.h"

HWY_BEFORE_NAMESPACE();
namespace lodflow::simd::HWY_NAMESPACE {
namespace {

// Calls `kernel(lines, channel, index)` for the pieces of ChannelPieces. `channel` is that of the
// first line, and `index` its place in a matrix of blocks × channels.
template <class Kernel>
HWY_INLINE void ForEachPiece(ChannelPieces pieces, int64_t begin, int64_t end,
                             const Kernel& kernel) {
  const AxisSplit axis = pieces.channels;
  for (int64_t i = begin; i < end; ++i) {
    if (axis.inner != 1) {
      kernel(Row{i * axis.inner, axis.inner}, i % axis.count, i);
      continue;
    }
    const int64_t block = i / StripsOf(axis.count);
    const int64_t channel = i % StripsOf(axis.count) * kColumnsAtOnce;
    const int64_t row = block * ChannelPieces::kRows;
    kernel(Columns{row * axis.count + channel, std::min(ChannelPieces::kRows, axis.outer - row),
                   axis.count, static_cast<int>(std::min(kColumnsAtOnce, axis.count - channel))},
           channel, block * axis.count + channel);
  }
}

// The sums of x - center, or of its square.
HWY_FLATTEN void DeviationPieces(const float* x, const float* centers, bool squared, float* sums,
                                 ChannelPieces pieces, int64_t begin, int64_t end) {
  ForEachPiece(pieces, begin, end, [&](const auto lines, int64_t channel, int64_t index) HWY_ATTR {
    const auto center = Read(lines, centers + channel);
    const auto sum = lines.Sum([&](At at) HWY_ATTR {
      const V deviation = hn::Sub(at.Load(x), center[at]);
      return squared ? Square(deviation) : deviation;
    });
    Write(lines, sum, sums, index);
  });
}

template <class Lines>
HWY_INLINE auto Slopes(const Lines& lines, const BatchNormInputs& in, int64_t channel) {
  return PerLine(lines,
                 [&](int k) HWY_ATTR { return in.factors[channel + k] * in.gain[channel + k]; });
}

HWY_FLATTEN void BatchNormPieces(BatchNormInputs in, const float* offsets, float* y,
                                 ChannelPieces pieces, int64_t begin, int64_t end) {
  ForEachPiece(pieces, begin, end, [&](const auto lines, int64_t channel, int64_t) HWY_ATTR {
    const auto center = Read(lines, in.means + channel);
    const auto slope = Slopes(lines, in, channel);
    const auto offset = Read(lines, offsets + channel);
    lines.ForEach([&](At at) HWY_ATTR {
      at.Store(hn::MulAdd(hn::Sub(at.Load(in.x), center[at]), slope[at], offset[at]), y);
    });
  });
}

// With frozen statistics, dx needs none of the sums, and this writes it too. Else it is null.
HWY_FLATTEN void GradientSumPieces(BatchNormInputs in, const float* dy, float* dx, float* dgain,
                                   float* doffset, ChannelPieces pieces, int64_t begin,
                                   int64_t end) {
  ForEachPiece(pieces, begin, end, [&](const auto lines, int64_t channel, int64_t index) HWY_ATTR {
    const auto center = Read(lines, in.means + channel);
    const auto factor = Read(lines, in.factors + channel);
    const auto term = [&](At at) HWY_ATTR {
      return MulNoNan(at.Load(dy), hn::Mul(hn::Sub(at.Load(in.x), center[at]), factor[at]));
    };
    Write(lines, lines.Sum(term), dgain, index);
    const auto slope = Slopes(lines, in, channel);
    const auto given = [&](At at) HWY_ATTR {
      const V value = at.Load(dy);
      if (dx != nullptr) at.Store(hn::Mul(slope[at], value), dx);
      return value;
    };
    Write(lines, lines.Sum(given), doffset, index);
  });
}

HWY_FLATTEN void BatchNormGradPieces(BatchNormInputs in, float share, const float* dy,
                                     const float* dgain, const float* doffset, float* dx,
                                     ChannelPieces pieces, int64_t begin, int64_t end) {
  ForEachPiece(pieces, begin, end, [&](const auto lines, int64_t channel, int64_t) HWY_ATTR {
    const auto center = Read(lines, in.means + channel);
    const auto factor = Read(lines, in.factors + channel);
    const auto slope = Slopes(lines, in, channel);
    const auto tilt = Read(lines, dgain + channel);
    const auto shift = Read(lines, doffset + channel);
    lines.ForEach([&](At at) HWY_ATTR {
      const V normal = hn::Mul(hn::Sub(at.Load(in.x), center[at]), factor[at]);
      const V lost = hn::Mul(Splat(share), hn::MulAdd(normal, tilt[at], shift[at]));
      at.Store(hn::Mul(slope[at], hn::Sub(at.Load(dy), lost)), dx);
    });
  });
}

}  // namespace
}  // namespace lodflow::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow::simd {

HWY_EXPORT(DeviationPieces);
HWY_EXPORT(BatchNormPieces);
HWY_EXPORT(GradientSumPieces);
HWY_EXPORT(BatchNormGradPieces);

namespace {

// A sum for each block and channel.
struct Subtotals {
  Subtotals(DeviceContext& device, ChannelPieces pieces)
      : axis{1, pieces.blocks(), pieces.channels.count},
        memory(device.allocator().Allocate(axis.count * axis.inner * sizeof(float))) {}

  float* data() const { return memory.data<float>(); }
  void AddUp(DeviceContext& device, double scale, float* totals) const {
    device.SumAxis(DataType::kFloat32, data(), axis, scale, totals);
  }

  AxisSplit axis;
  Buffer memory;
};

}  // namespace

void ChannelMoments(DeviceContext& device, AxisSplit channels, const float* x, float* means,
                    float* variances) {
  const ChannelPieces pieces = {channels};
  const Subtotals sums(device, pieces);
  const int64_t size = channels.outer * channels.inner;
  const auto mean_deviation = [&](const float* centers, bool squared, float* to) {
    pieces.ForEach(device.threads, HWY_DYNAMIC_DISPATCH(DeviationPieces), x, centers, squared,
                   sums.data());
    sums.AddUp(device, 1 / std::max(1.0, static_cast<double>(size)), to);
  };
  // Measured from one of its values, the mean of a constant channel is exact.
  float* origins = variances;
  for (int64_t c = 0; c < channels.count; ++c) origins[c] = size > 0 ? x[c * channels.inner] : 0;
  mean_deviation(origins, false, means);
  for (int64_t c = 0; c < channels.count; ++c) means[c] += origins[c];
  mean_deviation(means, true, variances);
}

void BatchNorm(int threads, const BatchNormInputs& in, const float* offset, float* y) {
  ChannelPieces{in.channels}.ForEach(threads, HWY_DYNAMIC_DISPATCH(BatchNormPieces), in, offset, y);
}

void BatchNormGrad(DeviceContext& device, const BatchNormInputs& in, float share, const float* dy,
                   float* dx, float* dgain, float* doffset) {
  const ChannelPieces pieces = {in.channels};
  const Subtotals gains(device, pieces);
  const Subtotals offsets(device, pieces);
  pieces.ForEach(device.threads, HWY_DYNAMIC_DISPATCH(GradientSumPieces), in, dy,
                 share == 0 ? dx : nullptr, gains.data(), offsets.data());
  gains.AddUp(device, 1, dgain);
  offsets.AddUp(device, 1, doffset);
  if (dx == nullptr || share == 0) return;
  pieces.ForEach(device.threads, HWY_DYNAMIC_DISPATCH(BatchNormGradPieces), in, share, dy, dgain,
                 doffset, dx);
}

}  // namespace lodflow::simd
#endif
