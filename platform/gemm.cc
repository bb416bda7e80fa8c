// b is packed into panels, each a few vectors wide and k deep, so that the inner loop reads it in
// order. A tile of c then stays in registers while it takes one broadcast of a for each row and one
// load of b for each vector. Weights are packed once, which is what makes small products fast.
#include "platform/gemm.h"

#include <algorithm>
#include <cstring>

#include "platform/threads.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/gemm.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace lodflow::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

template <class T>
struct Kernel {
  using Tag = hn::CappedTag<T, 64 / sizeof(T)>;
  using V = hn::Vec<Tag>;
  static constexpr Tag kTag = {};
  static constexpr int64_t kLanes = hn::MaxLanes(Tag());

  // A tile takes 24 of AVX-512's 32 registers, or 12 of 16 elsewhere.
  static constexpr int kRows = 6;
  static constexpr int kVectors = kLanes * sizeof(T) == 64 ? 4 : 2;
  static constexpr int64_t kPanel = kVectors * kLanes;
  // A tile's rows of a stay in L1, and a block of b in L2.
  static constexpr int64_t kDepth = 256;
  static constexpr int64_t kBlockPanels = (int64_t{256} << 10) / (kDepth * kPanel * sizeof(T));

  static int64_t Panels(const Product& p) { return (p.n + kPanel - 1) / kPanel; }

  static void PackPanel(const Product& p, int64_t panel, T* to) {
    const T* b = static_cast<const T*>(p.b);
    const int64_t first = panel * kPanel;
    const int64_t width = std::min(kPanel, p.n - first);
    if (width < kPanel) std::fill_n(to, p.k * kPanel, T(0));
    for (int64_t i = 0; i < p.k; ++i, to += kPanel) {
      if (p.transpose_b) {
        for (int64_t j = 0; j < width; ++j) to[j] = b[(first + j) * p.k + i];
      } else if (width == kPanel) {
        std::memcpy(to, b + i * p.n + first, kPanel * sizeof(T));
      } else {
        std::copy_n(b + i * p.n + first, width, to);
      }
    }
  }

  static Buffer Pack(const Product& p, Allocator& scratch, int threads) {
    Buffer packed = scratch.Allocate(Panels(p) * kPanel * p.k * sizeof(T));
    ParallelFor(threads, Panels(p), kPanel * p.k, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) PackPanel(p, i, packed.data<T>() + i * kPanel * p.k);
    });
    return packed;
  }

  // A few rows of a, times some panels of b, over `depth` values of k.
  struct Strip {
    const T* a;
    int64_t a_pitch;
    const T* b;
    int64_t b_pitch;  // From one panel to the next.
    T* c;
    int64_t c_pitch;
    int64_t depth;
    int64_t columns;
    bool accumulate;
  };

  template <int kHeight, int kPanels>
  static HWY_INLINE void Tile(const Strip& s, const T* b, T* c, int64_t c_pitch) {
    constexpr int kWidth = kPanels * kVectors;
    V sums[kHeight][kWidth];
#pragma GCC unroll 8
    for (int r = 0; r < kHeight; ++r) {
#pragma GCC unroll 8
      for (int j = 0; j < kWidth; ++j) {
        sums[r][j] = s.accumulate ? hn::LoadU(kTag, c + r * c_pitch + j * kLanes) : hn::Zero(kTag);
        __builtin_prefetch(c + r * c_pitch + j * kLanes, 1);
      }
    }
    const T* a = s.a;
    const int64_t a_pitch = s.a_pitch;
    const int64_t b_pitch = s.b_pitch;
#pragma GCC unroll 4
    for (const T* end = a + s.depth; a != end; ++a, b += kPanel) {
      V row[kWidth];
#pragma GCC unroll 8
      for (int j = 0; j < kWidth; ++j) {
        row[j] = hn::Load(kTag, b + j / kVectors * b_pitch + j % kVectors * kLanes);
      }
#pragma GCC unroll 8
      for (int r = 0; r < kHeight; ++r) {
        const V factor = hn::Set(kTag, a[r * a_pitch]);
#pragma GCC unroll 8
        for (int j = 0; j < kWidth; ++j) sums[r][j] = hn::MulAdd(factor, row[j], sums[r][j]);
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kHeight; ++r) {
#pragma GCC unroll 8
      for (int j = 0; j < kWidth; ++j) hn::StoreU(sums[r][j], kTag, c + r * c_pitch + j * kLanes);
    }
  }

  template <int kHeight>
  static HWY_NOINLINE void RunStrip(const Strip& s) {
    // With few rows, one panel has too few sums to hide the latency of a multiply-add.
    constexpr int kPanels = kHeight <= 2 ? 2 : 1;
    const T* b = s.b;
    int64_t j = 0;
    for (; j + kPanels * kPanel <= s.columns; j += kPanels * kPanel, b += kPanels * s.b_pitch) {
      Tile<kHeight, kPanels>(s, b, s.c + j, s.c_pitch);
    }
    for (; j < s.columns; j += kPanel, b += s.b_pitch) {
      T edge[kHeight][kPanel] = {};
      const int64_t width = std::min(kPanel, s.columns - j);
      for (int r = 0; s.accumulate && r < kHeight; ++r) {
        std::copy_n(s.c + r * s.c_pitch + j, width, edge[r]);
      }
      Tile<kHeight, 1>(s, b, edge[0], kPanel);
      for (int r = 0; r < kHeight; ++r) std::copy_n(edge[r], width, s.c + r * s.c_pitch + j);
    }
  }

  struct Range {
    int64_t begin, end;
  };

  // All of `rows`, for one block of b.
  static void RunBlock(const Product& p, Strip strip, Range rows, int64_t first_k) {
    constexpr void (*kStrips[])(const Strip&) = {RunStrip<1>, RunStrip<2>, RunStrip<3>,
                                                 RunStrip<4>, RunStrip<5>, RunStrip<6>};
    const T* a = static_cast<const T*>(p.a);
    T gathered[kRows][kDepth];
    for (int64_t row = rows.begin, height = 0; row < rows.end; row += height) {
      // The last two strips share their rows, since a very low one is slow.
      const int64_t left = rows.end - row;
      height = left <= kRows ? left : std::min<int64_t>(kRows, (left + 1) / 2);
      strip.a = p.transpose_a ? gathered[0] : a + row * p.k + first_k;
      strip.a_pitch = p.transpose_a ? kDepth : p.k;
      for (int64_t i = 0; p.transpose_a && i < strip.depth; ++i) {
        for (int r = 0; r < height; ++r) gathered[r][i] = a[(first_k + i) * p.m + row + r];
      }
      kStrips[height - 1](strip);
      strip.c += height * p.n;
    }
  }

  static void RunPart(const Product& p, const T* packed, Range rows, Range panels) {
    for (int64_t panel = panels.begin; panel < panels.end; panel += kBlockPanels) {
      const int64_t column = panel * kPanel;
      const int64_t end = std::min(p.n, std::min(panels.end, panel + kBlockPanels) * kPanel);
      for (int64_t k = 0; k < p.k; k += kDepth) {
        const Strip strip = {.a = nullptr,
                             .a_pitch = 0,
                             .b = packed + column * p.k + k * kPanel,
                             .b_pitch = p.k * kPanel,
                             .c = static_cast<T*>(p.c) + rows.begin * p.n + column,
                             .c_pitch = p.n,
                             .depth = std::min(kDepth, p.k - k),
                             .columns = end - column,
                             .accumulate = k > 0};
        RunBlock(p, strip, rows, k);
      }
    }
  }

  static void Run(const Product& p, Allocator& scratch, int threads) {
    if (p.m * p.n * p.k == 0) {
      std::fill_n(static_cast<T*>(p.c), p.m * p.n, T(0));
      return;
    }
    const auto pack = [&] { return Pack(p, scratch, threads); };
    const Buffer::DerivedKey key = {reinterpret_cast<int64_t>(p.b), p.k, p.n, kPanel};
    const Buffer packed = p.weights ? p.weights->Derived(p.transpose_b, key, pack) : pack();
    const T* b = packed.data<T>();

    // Threads divide the larger operand, so that each reads only its share of it.
    constexpr int64_t kProductsPerOperation = 16;
    if (p.m >= p.n || Panels(p) < threads) {
      const int64_t cost = p.n * p.k / kProductsPerOperation;
      ParallelFor(threads, p.m, cost, [&](int64_t begin, int64_t end) {
        RunPart(p, b, {begin, end}, {0, Panels(p)});
      });
    } else {
      const int64_t cost = std::max<int64_t>(p.m, 4) * p.k * kPanel / kProductsPerOperation;
      ParallelFor(threads, Panels(p), cost, [&](int64_t begin, int64_t end) {
        RunPart(p, b, {0, p.m}, {begin, end});
      });
    }
  }
};

void RunProduct(const Product& product, Allocator& scratch, int threads) {
  VisitAmong<float, double>(product.type,
                            [&]<class T>(T) { Kernel<T>::Run(product, scratch, threads); });
}

}  // namespace lodflow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow {

HWY_EXPORT(RunProduct);

void Gemm(const Product& product, Allocator& scratch, int threads) {
  HWY_DYNAMIC_DISPATCH(RunProduct)(product, scratch, threads);
}

}  // namespace lodflow
#endif
