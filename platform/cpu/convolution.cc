// Two kernels. The direct one has a vector along each row of the result. It copies a patch of the
// input with its padding, and with the columns sorted by their remainder under the stride
// (polyphase form), so that every weight meets consecutive values at a fixed offset:
//
//   stride 2     a b c d e f   =>   a c e | b d f       weight 0 reads from a, 1 from b, 2 from c
//
// If rows are too short for a vector, the filters fill it instead: the im2col matrix, with a row
// for each stop, is multiplied by the packed weights.
//
// Filters of three rows take a third fewer multiplications by Winograd's algorithm F(2, 3).
#include "platform/cpu/convolution.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "platform/cpu/gemm.h"
#include "platform/cpu/threads.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/convolution.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lodflow::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

class DirectConvolution {
 public:
  using Tag = hn::CappedTag<float, 16>;
  static constexpr int64_t kLanes = hn::MaxLanes(Tag());

  DirectConvolution(const Convolution& c, Allocator& scratch, int threads)
      : c_(c), scratch_(scratch), phases_(std::min(c.across.stride, c.across.Span() + 1)) {
    ChoosePatch(threads);
    offsets_ = scratch.Allocate(c.Depth() * sizeof(int64_t));
    auto* offset = offsets_.data<int64_t>();
    for (int64_t kx = 0; kx < c.across.kernel; ++kx) {
      const int64_t cell = kx * c.across.dilation;
      offset[kx] = cell % c.across.stride * LinePitch() + cell / c.across.stride;
    }
    for (int64_t channel = 0, k = 0; channel < c.channels; ++channel) {
      for (int64_t ky = 0; ky < c.down.kernel; ++ky) {
        const int64_t row = channel * ChannelPitch() + ky * c.down.dilation * RowPitch();
        for (int64_t kx = 0; kx < c.across.kernel; ++kx) offset[k++] = row + offset[kx];
      }
    }
  }

  void Run(int threads) const {
    const int64_t down = Count(c_.down.stops, rows_), across = Count(c_.across.stops, columns_);
    const int64_t cost = rows_ * columns_ * c_.filters * (c_.Depth() + 16) / 16;
    ParallelFor(
        threads, c_.images * c_.groups * down * across, cost, [&](int64_t begin, int64_t end) {
          const Buffer memory = scratch_.Allocate(PatchFloats() * sizeof(float));
          const Buffer vectors =
              scratch_.Allocate((rows_ * Count(columns_, kLanes) + kMaxVectors) * sizeof(Vector));
          for (int64_t i = begin; i < end; ++i) {
            const int64_t top = i / across % down * rows_, left = i % across * columns_;
            RunPatch({i / across / down, top, std::min(rows_, c_.down.stops - top), left,
                      std::min(columns_, c_.across.stops - left), memory.data<float>(),
                      vectors.data<Vector>()});
          }
        });
  }

 private:
  static constexpr Tag kTag = {};
  static constexpr int kFilters = 6;
  static constexpr int kMaxVectors = 8;
  // A patch stays in L2, and the results of a tile's filters in L1.
  static constexpr int64_t kPatchFloats = 32 << 10;
  static constexpr int64_t kPatchStops = 1 << 10;

  // Consecutive stops of one row: where they are in the patch, and in a channel of the result.
  struct Vector {
    int64_t from;
    int64_t to;
  };

  // A rectangle of stops, in one group of one image.
  struct Patch {
    int64_t image_and_group;
    int64_t top, rows;
    int64_t left, columns;
    float* cells;
    Vector* vectors;
  };

  static int64_t Count(int64_t total, int64_t each) { return (total + each - 1) / each; }
  int64_t InputRows(int64_t rows) const { return (rows - 1) * c_.down.stride + c_.down.Span() + 1; }
  int64_t LinePitch() const {
    return Count(columns_ + c_.across.Span() / c_.across.stride, kLanes) * kLanes + kLanes;
  }
  int64_t RowPitch() const { return phases_ * LinePitch(); }
  // An odd number of cache lines spreads the channels over the cache's sets.
  int64_t ChannelPitch() const { return (Count(InputRows(rows_) * RowPitch(), 16) | 1) * 16; }
  int64_t PatchFloats() const { return c_.channels * ChannelPitch(); }

  // Adds rows and halves columns only while the padding around a patch stays a small part of it.
  void ChoosePatch(int threads) {
    const double least = (c_.down.Span() + 1.0) * (c_.across.Span() + 16.0 * kLanes * phases_) *
                         static_cast<double>(c_.down.stride) * static_cast<double>(c_.channels);
    LODFLOW_CHECK(least < 0x1p50, "the window of the convolution is too large");
    const int64_t planes = c_.images * c_.groups;
    const int64_t share = Count(c_.Stops(), Count(threads, planes));
    const int64_t most = std::min(kPatchStops, std::max(share, 8 * kLanes));
    const int64_t narrowest = std::max(8 * kLanes, 2 * c_.across.Span() / c_.across.stride);
    columns_ = c_.across.stops;
    while (columns_ > narrowest && (columns_ > most || PatchFloats() > kPatchFloats))
      columns_ = Count(columns_, 4 * kLanes) * 2 * kLanes;
    const int64_t fitting = kPatchFloats / std::max<int64_t>(c_.channels * RowPitch(), 1);
    rows_ = std::max((fitting - c_.down.Span()) / c_.down.stride, c_.down.Span());
    rows_ = std::clamp<int64_t>(std::min(rows_, most / columns_), 1, c_.down.stops);
    rows_ = Count(c_.down.stops, Count(c_.down.stops, rows_));
  }

  static HWY_INLINE void CopyLine(const float* from, int64_t stride, int64_t count, float* to) {
    if (stride == 1 && count >= kLanes) {
      for (int64_t j = 0; j < count - kLanes; j += kLanes)
        hn::StoreU(hn::LoadU(kTag, from + j), kTag, to + j);
      hn::StoreU(hn::LoadU(kTag, from + count - kLanes), kTag, to + count - kLanes);
    } else if (stride == 2) {
      for (int64_t j = 0; j < count; ++j) to[j] = from[2 * j];
    } else {
      for (int64_t j = 0; j < count; ++j) to[j] = from[j * stride];
    }
  }

  void CopyPatch(const Patch& patch) const {
    const int64_t height = c_.down.size, width = c_.across.size, stride = c_.across.stride;
    const int64_t line_pitch = LinePitch(), row_pitch = RowPitch(), channel_pitch = ChannelPitch();
    const int64_t first_row = c_.down.Start(patch.top), rows = InputRows(patch.rows);
    const float* image = c_.x + patch.image_and_group * c_.channels * height * width;
    const auto zero = [](float* line, int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t j = begin / kLanes * kLanes; j < end; j += kLanes)
        hn::Store(hn::Zero(kTag), kTag, line + j);
    };
    for (int64_t phase = 0; phase < phases_; ++phase) {
      const int64_t start = c_.across.Start(patch.left) + phase;
      const int64_t begin = std::clamp<int64_t>(Count(-start, stride), 0, line_pitch);
      const int64_t end = std::clamp(Count(width - start, stride), begin, line_pitch);
      for (int64_t channel = 0; channel < c_.channels; ++channel) {
        float* line = patch.cells + channel * channel_pitch + phase * line_pitch;
        for (int64_t y = first_row; y < first_row + rows; ++y, line += row_pitch) {
          if (y < 0 || y >= height || begin == end) {
            zero(line, 0, line_pitch);
            continue;
          }
          zero(line, 0, begin);
          zero(line, end, line_pitch);
          CopyLine(image + (channel * height + y) * width + start + begin * stride, stride,
                   end - begin, line + begin);
        }
      }
    }
  }

  template <int kHeight>
  HWY_NOINLINE void RunFilters(const Patch& patch, int64_t vectors, int64_t filter,
                               float* y) const {
    constexpr int kWidth = kHeight == 1 ? kMaxVectors : (kHeight <= 3 || kLanes == 16 ? 4 : 2);
    const int64_t depth = c_.Depth(), stops = c_.Stops();
    const int64_t* offsets = offsets_.data<int64_t>();
    const float* weights = c_.weights + filter * depth;
    for (const Vector* at = patch.vectors; at < patch.vectors + vectors; at += kWidth) {
      hn::Vec<Tag> sums[kHeight][kWidth];
      const float* origins[kWidth];
#pragma GCC unroll 8
      for (int j = 0; j < kWidth; ++j) {
        origins[j] = patch.cells + at[j].from;
#pragma GCC unroll 8
        for (int r = 0; r < kHeight; ++r) {
          sums[r][j] = hn::Set(kTag, c_.bias != nullptr ? c_.bias[filter + r] : 0);
          if (j * kLanes % 16 == 0) __builtin_prefetch(y + r * stops + at[j].to + 128, 1);
        }
      }
#pragma GCC unroll 2
      for (int64_t k = 0; k < depth; ++k) {
        hn::Vec<Tag> cells[kWidth];
#pragma GCC unroll 8
        for (int j = 0; j < kWidth; ++j) cells[j] = hn::LoadU(kTag, origins[j] + offsets[k]);
#pragma GCC unroll 8
        for (int r = 0; r < kHeight; ++r) {
          const auto weight = hn::Set(kTag, weights[r * depth + k]);
#pragma GCC unroll 8
          for (int j = 0; j < kWidth; ++j) sums[r][j] = hn::MulAdd(weight, cells[j], sums[r][j]);
        }
      }
      // A row that is shorter than a vector is stored by way of this.
      HWY_ALIGN float narrow[kHeight * kWidth][kLanes];
      const bool whole = patch.columns >= kLanes;
#pragma GCC unroll 8
      for (int r = 0; r < kHeight; ++r) {
#pragma GCC unroll 8
        for (int j = 0; j < kWidth; ++j)
          hn::StoreU(sums[r][j], kTag, whole ? y + r * stops + at[j].to : narrow[r * kWidth + j]);
      }
      for (int i = 0; !whole && i < kHeight * kWidth; ++i)
        std::memcpy(y + i / kWidth * stops + at[i % kWidth].to, narrow[i], 4 * patch.columns);
    }
  }

  // The last vector of a row overlaps the one before, and the last tile repeats a vector.
  int64_t ListVectors(const Patch& patch) const {
    const int64_t last = std::max<int64_t>(patch.columns - kLanes, 0);
    const int64_t from_pitch = c_.down.stride * RowPitch();
    Vector* next = patch.vectors;
    for (int64_t row = 0; row < patch.rows; ++row) {
      for (int64_t j = 0; j < patch.columns; j += kLanes)
        *next++ = {row * from_pitch + std::min(j, last), row * c_.across.stops + std::min(j, last)};
    }
    std::fill_n(next, kMaxVectors, next[-1]);
    return next - patch.vectors;
  }

  void RunPatch(const Patch& patch) const {
    using Kernel = void (DirectConvolution::*)(const Patch&, int64_t, int64_t, float*) const;
    constexpr Kernel kKernels[kFilters] = {
        &DirectConvolution::RunFilters<1>, &DirectConvolution::RunFilters<2>,
        &DirectConvolution::RunFilters<3>, &DirectConvolution::RunFilters<4>,
        &DirectConvolution::RunFilters<5>, &DirectConvolution::RunFilters<6>};
    CopyPatch(patch);
    const int64_t vectors = ListVectors(patch);
    const int64_t group = patch.image_and_group % c_.groups;
    float* y = c_.y + patch.image_and_group * c_.filters * c_.Stops() +
               patch.top * c_.across.stops + patch.left;
    for (int64_t done = 0, height = 0; done < c_.filters; done += height) {
      // The last two tiles are balanced, since a very low one is slow.
      const int64_t left = c_.filters - done;
      height = std::min<int64_t>(kFilters, left > kFilters ? (left + 1) / 2 : left);
      (this->*kKernels[height - 1])(patch, vectors, group * c_.filters + done,
                                    y + done * c_.Stops());
      if (c_.epilogue != nullptr) RunEpilogue(patch, height, y + done * c_.Stops());
    }
  }

  void RunEpilogue(const Patch& patch, int64_t filters, float* y) const {
    int64_t rows = patch.rows, count = patch.columns;
    if (count == c_.across.stops) count *= std::exchange(rows, 1);
    if (count == c_.Stops()) count *= std::exchange(filters, 1);
    for (int64_t i = 0; i < filters * rows; ++i) {
      float* run = y + i / rows * c_.Stops() + i % rows * c_.across.stops;
      c_.epilogue->Evaluate(&run, &run, count);
    }
  }

  const Convolution& c_;
  Allocator& scratch_;
  int64_t phases_;
  int64_t rows_ = 1;     // The stops of a patch.
  int64_t columns_ = 1;  // Likewise.
  Buffer offsets_;       // For each weight of a filter, where it reads in the patch.
};

// Two rows of the result, one dilation apart, come from four rows d of the input and the three rows
// g of a filter, by four convolutions of one row each:
//
//   m0 = (d0 - d2) g0     m1 = (d1 + d2) (g0 + g1 + g2) / 2     y0 = m0 + m1 + m2
//   m3 = (d1 - d3) g2     m2 = (d2 - d1) (g0 - g1 + g2) / 2     y1 = m1 - m2 - m3
//
// Those are the groups of a direct convolution, over a band of such pairs that stays in the cache.
class WinogradConvolution {
 public:
  static bool Gains(const Convolution& c) {
    return c.down.kernel == 3 && c.down.stride == 1 && c.down.stops >= 8 * c.down.dilation &&
           c.groups == 1 && c.channels * c.across.kernel >= 48 && c.filters >= 32;
  }

  WinogradConvolution(const Convolution& c, Allocator& scratch) : c_(c), scratch_(scratch) {
    const auto transform = [&] { return TransformedWeights(); };
    weights_ = c.memory_of_weights->Derived(
        0, {reinterpret_cast<int64_t>(c.weights), c.filters, c.channels, -c.across.kernel},
        transform);
    if (!weights_) weights_ = transform();
  }

  void Run(int threads) const {
    constexpr int64_t kBandStops = 256;
    const int64_t apart = c_.down.dilation, width = std::max(c_.across.size, c_.across.stops);
    const int64_t pairs = (c_.down.stops + 2 * apart - 1) / (2 * apart) * apart;
    const int64_t each = std::clamp<int64_t>(kBandStops / width, 1, pairs),
                  bands = (pairs + each - 1) / each;
    const int64_t cost = each * c_.across.stops * c_.filters * c_.Depth() / 12;
    ParallelFor(threads, c_.images * bands, cost, [&](int64_t begin, int64_t end) {
      const int64_t inputs = 4 * c_.channels * each * c_.across.size;
      const Buffer memory =
          scratch_.Allocate((inputs + (4 * c_.filters * each + 1) * width) * sizeof(float));
      float* zeros = memory.data<float>();
      std::fill_n(zeros, width, 0.0F);
      for (int64_t i = begin; i < end; ++i) {
        const int64_t first = i % bands * each, count = std::min(each, pairs - first);
        const Convolution band = {1,
                                  4,
                                  c_.channels,
                                  c_.filters,
                                  {count, 1, 1, 1, 0, count},
                                  c_.across,
                                  zeros + width,
                                  weights_.data<float>(),
                                  nullptr,
                                  nullptr,
                                  nullptr,
                                  zeros + width + inputs};
        TransformInput(i / bands, first, count, zeros, zeros + width);
        DirectConvolution(band, scratch_, 1).Run(1);
        TransformResult(i / bands, first, count, band.y);
      }
    });
  }

 private:
  int64_t FirstRowOf(int64_t pair) const {
    return pair + pair / c_.down.dilation * c_.down.dilation;
  }

  Buffer TransformedWeights() const {
    const int64_t width = c_.across.kernel, count = c_.filters * c_.channels * width;
    Buffer buffer = scratch_.Allocate(4 * count * sizeof(float));
    for (int64_t i = 0; i < count; ++i) {
      const float* g = c_.weights + i / width * 3 * width + i % width;
      const double ends = double{g[0]} + g[2 * width];
      const double rows[] = {g[0], (ends + g[width]) / 2, (ends - g[width]) / 2, g[2 * width]};
      for (int t = 0; t < 4; ++t) buffer.data<float>()[t * count + i] = static_cast<float>(rows[t]);
    }
    return buffer;
  }

  void TransformInput(int64_t image, int64_t first, int64_t pairs, const float* zeros,
                      float* to) const {
    const int64_t width = c_.across.size, part = c_.channels * pairs * width;
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t top = c_.down.Start(FirstRowOf(first + pair));
      for (int64_t channel = 0; channel < c_.channels; ++channel) {
        const float* d[4];
        for (int64_t t = 0, y = top; t < 4; ++t, y += c_.down.dilation) {
          const bool inside = y >= 0 && y < c_.down.size;
          d[t] =
              inside ? c_.x + ((image * c_.channels + channel) * c_.down.size + y) * width : zeros;
        }
        float* row = to + (channel * pairs + pair) * width;
#pragma omp simd
        for (int64_t j = 0; j < width; ++j) {
          row[j] = d[0][j] - d[2][j];
          row[part + j] = d[1][j] + d[2][j];
          row[2 * part + j] = d[2][j] - d[1][j];
          row[3 * part + j] = d[1][j] - d[3][j];
        }
      }
    }
  }

  void TransformResult(int64_t image, int64_t first, int64_t pairs, float* products) const {
    const int64_t width = c_.across.stops, part = c_.filters * pairs * width;
    for (int64_t filter = 0; filter < c_.filters; ++filter) {
      const float bias = c_.bias != nullptr ? c_.bias[filter] : 0;
      float* m = products + filter * pairs * width;
#pragma omp simd
      for (int64_t j = 0; j < pairs * width; ++j) {
        m[j] = m[j] + (m[part + j] + m[2 * part + j]) + bias;
        m[part + j] = m[part + j] - m[2 * part + j] - m[3 * part + j] + bias;
      }
      for (int64_t half = 0; half < 2; ++half, m += part) {
        if (c_.epilogue != nullptr) c_.epilogue->Evaluate(&m, &m, pairs * width);
        for (int64_t pair = 0; pair < pairs; ++pair) {
          const int64_t y = FirstRowOf(first + pair) + half * c_.down.dilation;
          if (y >= c_.down.stops) continue;
          std::copy_n(m + pair * width, width,
                      c_.y + ((image * c_.filters + filter) * c_.down.stops + y) * width);
        }
      }
    }
  }

  const Convolution& c_;
  Allocator& scratch_;
  Buffer weights_;  // [4, filters, channels, width]
};

// Writes a row of the im2col matrix.
void GatherWindow(const Convolution& c, const float* image, int64_t stop, float* row) {
  const int64_t top = c.down.Start(stop / c.across.stops);
  const int64_t left = c.across.Start(stop % c.across.stops);
  const int64_t plane = c.down.size * c.across.size, taps = c.down.kernel * c.across.kernel;
  for (int64_t ky = 0, y = top; ky < c.down.kernel; ++ky, y += c.down.dilation) {
    for (int64_t kx = 0, x = left; kx < c.across.kernel; ++kx, x += c.across.dilation, ++row) {
      if (y < 0 || y >= c.down.size || x < 0 || x >= c.across.size) {
        for (int64_t i = 0; i < c.channels; ++i) row[i * taps] = 0;
        continue;
      }
      const float* cell = image + y * c.across.size + x;
      for (int64_t i = 0; i < c.channels; ++i) row[i * taps] = cell[i * plane];
    }
  }
}

void ConvolveByGemm(const Convolution& c, Allocator& scratch, int threads) {
  constexpr int64_t kRowsAtOnce = 48;
  const int64_t depth = c.Depth(), stops = c.Stops(), total = c.images * stops;
  for (int64_t group = 0; group < c.groups; ++group) {
    const Product weights = {.type = DataType::kFloat32,
                             .n = c.filters,
                             .k = depth,
                             .b = c.weights + group * c.filters * depth,
                             .transpose_b = true,
                             .weights = c.groups == 1 ? c.memory_of_weights : nullptr,
                             .bias = c.bias != nullptr ? c.bias + group * c.filters : nullptr};
    const Buffer packed = PackedWeights(weights, 1, scratch, threads);
    const int64_t parts = (total + kRowsAtOnce - 1) / kRowsAtOnce;
    ParallelFor(
        threads, parts, kRowsAtOnce * c.filters * depth / 16, [&](int64_t part, int64_t end) {
          const int64_t most = std::min(total, kRowsAtOnce);
          const Buffer memory = scratch.Allocate(most * (depth + c.filters) * sizeof(float));
          float* im2col = memory.data<float>();
          float* sums = im2col + most * depth;
          Product gemm = weights;
          gemm.a = im2col;
          gemm.c = sums;
          for (int64_t first = part * kRowsAtOnce; part < end; ++part, first += kRowsAtOnce) {
            gemm.m = std::min(kRowsAtOnce, total - first);
            const auto plane = [&](int64_t i) { return (first + i) / stops * c.groups + group; };
            for (int64_t i = 0; i < gemm.m; ++i) {
              GatherWindow(c, c.x + plane(i) * c.channels * c.down.size * c.across.size,
                           (first + i) % stops, im2col + i * depth);
            }
            Gemm(gemm, packed, scratch, parts == 1 ? threads : 1);
            if (c.epilogue != nullptr) c.epilogue->Evaluate(&sums, &sums, gemm.m * c.filters);
            for (int64_t i = 0; i < gemm.m; ++i) {
              float* y = c.y + plane(i) * c.filters * stops + (first + i) % stops;
              for (int64_t f = 0; f < c.filters; ++f) y[f * stops] = sums[i * c.filters + f];
            }
          }
        });
  }
}

bool HasInfinity(const float* x, int64_t count) {
  int found = 0;
  for (int64_t i = 0; i < count; ++i) found |= static_cast<int>(std::abs(x[i]) == HUGE_VALF);
  return found != 0;
}

void RunConvolution(const Convolution& convolution, Allocator& scratch, int threads) {
  Convolution c = convolution;
  if (c.images * c.filters * c.Stops() == 0) return;
  const auto pointwise = [](const Slide& slide) {
    return slide.kernel == 1 && slide.stride == 1 && slide.stops == slide.size;
  };
  if (pointwise(c.down) && pointwise(c.across)) {
    c.across = {c.Stops(), 1, 1, 1, 0, c.Stops()};
    c.down = {1, 1, 1, 1, 0, 1};
  }
  // Only the GEMM keeps the rounding of a very long sum from growing.
  constexpr int64_t kMaxDepth = 8192;
  const bool fills_vectors = c.across.stops >= DirectConvolution::kLanes * 3 / 2 ||
                             c.across.stops == DirectConvolution::kLanes;
  if (c.Depth() > kMaxDepth || (!fills_vectors && (c.filters >= 8 || c.groups == 1)))
    return ConvolveByGemm(c, scratch, threads);
  if (!WinogradConvolution::Gains(c)) return DirectConvolution(c, scratch, threads).Run(threads);
  // Winograd's differences would turn an infinity into NaN. Each image is judged on its own.
  const int64_t cells = c.channels * c.down.size * c.across.size;
  if (!HasInfinity(c.x, c.images * cells)) return WinogradConvolution(c, scratch).Run(threads);
  for (int64_t left = std::exchange(c.images, 1); left > 0; --left) {
    HasInfinity(c.x, cells) ? DirectConvolution(c, scratch, threads).Run(threads)
                            : WinogradConvolution(c, scratch).Run(threads);
    c.x += cells;
    c.y += c.filters * c.Stops();
  }
}

}  // namespace lodflow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow {

HWY_EXPORT(RunConvolution);

void Convolve(const Convolution& convolution, Allocator& scratch, int threads) {
  HWY_DYNAMIC_DISPATCH(RunConvolution)(convolution, scratch, threads);
}

}  // namespace lodflow
#endif
