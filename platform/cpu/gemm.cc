// A register-blocked GEMM with packed panels, as in GotoBLAS and BLIS. b is packed into panels,
// each a few vectors wide and k deep, so that the inner loop reads it in order. A tile of c then
// stays in registers while it takes one broadcast of a for each row and one load of b for each
// vector. Weights are packed once, which is what makes small GEMMs fast.
#include "platform/cpu/gemm.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "platform/cpu/simd.h"
#include "platform/cpu/threads.h"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "platform/cpu/gemm.cc"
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
  static constexpr int64_t kMaxPanel = 64;
  // A tile's rows of a stay in L1, and a block of b in L2.
  static constexpr int64_t kDepth = 256;
  static constexpr int64_t kBlockPanels = (int64_t{256} << 10) / (kDepth * kPanel * sizeof(T));

  static constexpr int64_t kMultiplyAddsPerOperation = 16;
  // The sums of a deeper GEMM move to totals in double after each k-block this long, so
  // that their rounding does not grow with k.
  static constexpr int64_t kKBlock = 32 * kDepth;

  static int64_t Panels(const Product& p) { return (p.n + kPanel - 1) / kPanel; }

  struct Range {
    int64_t begin, end;
  };

  // Four values from each of four rows become four columns of a panel.
  static HWY_INLINE void TurnSquare(const T* from, int64_t pitch, T* to) {
    using Four [[gnu::vector_size(4 * sizeof(T))]] = T;
    Four v[4];
    for (int i = 0; i < 4; ++i) std::memcpy(&v[i], from + i * pitch, sizeof(Four));
    for (int round = 0; round < 2; ++round) {
      const Four zipped[] = {__builtin_shufflevector(v[0], v[2], 0, 4, 1, 5),
                             __builtin_shufflevector(v[0], v[2], 2, 6, 3, 7),
                             __builtin_shufflevector(v[1], v[3], 0, 4, 1, 5),
                             __builtin_shufflevector(v[1], v[3], 2, 6, 3, 7)};
      for (int i = 0; i < 4; ++i) v[i] = zipped[i];
    }
    for (int i = 0; i < 4; ++i) std::memcpy(to + i * kPanel, &v[i], sizeof(Four));
  }

  // Makes a panel of `width` rows, each `depth` long.
  static void Turn(const T* from, int64_t pitch, int64_t width, int64_t depth, T* to) {
    // So much of the panel stays in L1 while it is filled.
    constexpr int64_t kRun = 64;
    if (width < kPanel) std::fill_n(to, depth * kPanel, T(0));
    const int64_t even_width = width / 4 * 4;
    const int64_t even_depth = depth / 4 * 4;
    for (int64_t top = 0; top < even_depth; top += kRun) {
      for (int64_t j = 0; j < even_width; j += 4) {
        for (int64_t i = top; i < std::min(even_depth, top + kRun); i += 4) {
          TurnSquare(from + j * pitch + i, pitch, to + i * kPanel + j);
        }
      }
    }
    for (int64_t j = 0; j < width; ++j) {
      for (int64_t i = j < even_width ? even_depth : 0; i < depth; ++i) {
        to[i * kPanel + j] = from[j * pitch + i];
      }
    }
  }

  // Packs rows `ks` of some panels of b, `pitch` apart.
  static void Pack(const Product& p, Range panels, Range ks, T* to, int64_t pitch) {
    const T* b = static_cast<const T*>(p.b);
    if (p.transpose_b) {
      for (int64_t first = panels.begin * kPanel; first < panels.end * kPanel; first += kPanel) {
        Turn(b + first * p.b_pitch + ks.begin, p.b_pitch, std::min(kPanel, p.n - first),
             ks.end - ks.begin, std::exchange(to, to + pitch));
      }
      return;
    }
    // Taking a few rows at a time reads b, and writes the panels, in runs of several cache lines.
    constexpr int64_t kRun = 8;
    for (int64_t top = ks.begin; top < ks.end; top += kRun) {
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const int64_t first = panel * kPanel;
        const int64_t width = std::min(kPanel, p.n - first);
        for (int64_t i = top; i < std::min(ks.end, top + kRun); ++i) {
          T* row = to + (panel - panels.begin) * pitch + (i - ks.begin) * kPanel;
          if (width == kPanel) {
            for (int64_t j = 0; j < kPanel; j += kLanes) {
              hn::Store(hn::LoadU(kTag, b + i * p.b_pitch + first + j), kTag, row + j);
              __builtin_prefetch(b + std::min(i + kRun, p.k - 1) * p.b_pitch + first + j);
            }
          } else {
            std::fill(std::copy_n(b + i * p.b_pitch + first, width, row), row + kPanel, T(0));
          }
        }
      }
    }
  }

  static Buffer PackWeights(const Product& p, Allocator& scratch, int threads) {
    const int64_t pitch = kPanel * p.k;
    Buffer packed = scratch.Allocate(Panels(p) * pitch * sizeof(T));
    ParallelFor(threads, Panels(p), pitch, [&](int64_t begin, int64_t end) {
      Pack(p, {begin, end}, {0, p.k}, packed.data<T>() + begin * pitch, pitch);
    });
    return packed;
  }

  // A few rows of a, times some panels of b, over `depth` values of k.
  struct Strip {
    const T* a;
    int64_t a_pitch;  // From one row to the next.
    int64_t a_step;   // From one k to the next.
    const T* b;
    int64_t b_pitch;  // From one panel to the next.
    T* c;
    int64_t c_pitch;
    int64_t depth;
    int64_t columns;
    bool accumulate;
    bool last;  // Whether this completes the sums.
    int64_t first_column;
  };

  template <int kHeight, int kPanels>
  static HWY_INLINE void Tile(const Strip& s, const T* b, T* c, int64_t c_pitch) {
    constexpr int kWidth = kPanels * kVectors;
    V sums[kHeight][kWidth];
#pragma GCC unroll 8
    for (int r = 0; r < kHeight; ++r) {
#pragma GCC unroll 8
      for (int j = 0; j < kWidth; ++j) {
        sums[r][j] = hn::Zero(kTag);
        __builtin_prefetch(c + r * c_pitch + j * kLanes, 1);
      }
    }
    const T* a = s.a;
    const int64_t a_pitch = s.a_pitch;
    const int64_t a_step = s.a_step;
    const int64_t b_pitch = s.b_pitch;
#pragma GCC unroll 4
    for (const T* end = b + s.depth * kPanel; b != end; a += a_step, b += kPanel) {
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
      for (int j = 0; j < kWidth; ++j) {
        T* to = c + r * c_pitch + j * kLanes;
        hn::StoreU(s.accumulate ? hn::Add(sums[r][j], hn::LoadU(kTag, to)) : sums[r][j], kTag, to);
      }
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

  // Applies the bias and the activation, while the rows are still in the cache.
  static void Epilogue(const Product& p, T* c, int64_t rows, int64_t first, int64_t columns) {
    if (p.bias == nullptr && p.activation == Activation::kIdentity) return;
    const T* bias = p.bias != nullptr ? static_cast<const T*>(p.bias) + first : nullptr;
    for (; rows > 0; --rows, c += p.c_pitch) {
      if constexpr (std::is_same_v<T, float>) {
        simd::Activate(p.activation, bias, c, columns);
      } else {
        for (int64_t j = 0; j < columns; ++j) {
          c[j] = Activate(p.activation, bias != nullptr ? c[j] + bias[j] : c[j]);
        }
      }
    }
  }

  static void RunStrips(const Product& p, Strip strip, int64_t rows) {
    constexpr void (*kStrips[])(const Strip&) = {RunStrip<1>, RunStrip<2>, RunStrip<3>,
                                                 RunStrip<4>, RunStrip<5>, RunStrip<6>};
    while (rows > 0) {
      // The last two strips are balanced, since a very low one is slow.
      const bool balance = rows > kRows && !p.transpose_a;
      const int64_t height = std::min<int64_t>(kRows, balance ? (rows + 1) / 2 : rows);
      kStrips[height - 1](strip);
      if (strip.last) Epilogue(p, strip.c, height, strip.first_column, strip.columns);
      strip.a += height * (p.transpose_a ? p.k : p.a_pitch);
      strip.c += height * strip.c_pitch;
      rows -= height;
    }
  }

  // A transposed a is packed too, as [strip, k, row], which its kernel reads in order.
  static Buffer PackTransposed(const Product& p, Allocator& scratch, int threads) {
    constexpr int64_t kRun = 8;
    Buffer packed = scratch.Allocate((p.m + kRows) * p.k * sizeof(T));
    const T* a = static_cast<const T*>(p.a);
    ParallelFor(threads, p.k, p.m, [&](int64_t begin, int64_t end) {
      for (int64_t top = begin; top < end; top += kRun) {
        for (int64_t row = 0; row < p.m; row += kRows) {
          for (int64_t i = top; i < std::min(end, top + kRun); ++i) {
            T* to = packed.data<T>() + row * p.k + i * kRows;
            if (row + kRows <= p.m) {
              std::memcpy(to, a + i * p.a_pitch + row, kRows * sizeof(T));
            } else {
              std::copy_n(a + i * p.a_pitch + row, p.m - row, to);
            }
          }
        }
      }
    });
    return packed;
  }

  // Moves some rows of c to their totals, or after the last k-block moves the totals back.
  static HWY_NOINLINE void EndKBlock(const Product& p, const Strip& s, int64_t rows, bool first,
                                     bool last, double* totals) {
    for (int64_t r = 0; r < rows; ++r, totals += s.columns) {
      T* c = s.c + r * s.c_pitch;
      for (int64_t j = 0; j < s.columns; ++j) totals[j] = (first ? 0 : totals[j]) + c[j];
      if (!last) continue;
      for (int64_t j = 0; j < s.columns; ++j) c[j] = static_cast<T>(totals[j]);
      Epilogue(p, c, 1, s.first_column, s.columns);
    }
  }

  // Without packed `weights`, each block of b is packed just before its use, and so stays in L2.
  static void RunRange(const Product& p, const T* a, const T* weights, Range rows, Range panels,
                       Allocator& scratch) {
    HWY_ALIGN T block[kBlockPanels * kPanel * kDepth];
    const int64_t a_step = p.transpose_a ? kRows : 1;
    const int64_t height = rows.end - rows.begin;
    const bool deep = p.k > kKBlock;
    const Buffer totals =
        deep ? scratch.Allocate(height * std::min(p.n, kBlockPanels * kPanel) * sizeof(double))
             : Buffer();
    for (int64_t panel = panels.begin; panel < panels.end; panel += kBlockPanels) {
      const int64_t end = std::min(panels.end, panel + kBlockPanels);
      for (int64_t k = 0; k < p.k; k += kDepth) {
        const int64_t depth = std::min(kDepth, p.k - k);
        const bool last = k + depth == p.k;
        const Strip strip = {.a = a + rows.begin * (p.transpose_a ? p.k : p.a_pitch) + k * a_step,
                             .a_pitch = p.transpose_a ? 1 : p.a_pitch,
                             .a_step = a_step,
                             .b = weights != nullptr ? weights + (panel * p.k + k) * kPanel : block,
                             .b_pitch = (weights != nullptr ? p.k : depth) * kPanel,
                             .c = static_cast<T*>(p.c) + rows.begin * p.c_pitch + panel * kPanel,
                             .c_pitch = p.c_pitch,
                             .depth = depth,
                             .columns = std::min(p.n, end * kPanel) - panel * kPanel,
                             .accumulate = k == 0 ? p.accumulate : k % kKBlock != 0,
                             .last = last && !deep,
                             .first_column = panel * kPanel};
        if (weights == nullptr) Pack(p, {panel, end}, {k, k + depth}, block, strip.b_pitch);
        RunStrips(p, strip, height);
        if (deep && (last || (k + depth) % kKBlock == 0)) {
          EndKBlock(p, strip, height, k < kKBlock, last, totals.data<double>());
        }
      }
    }
  }

  // Nothing, if the memory cannot keep it.
  static Buffer KeptWeights(const Product& p, int slot, Allocator& scratch, int threads) {
    if (p.weights == nullptr || p.n * p.k == 0) return {};
    const int64_t layout = (p.b_pitch * 2 + p.transpose_b) * kMaxPanel + kPanel - 1;
    return p.weights->Derived(slot, {reinterpret_cast<int64_t>(p.b), p.k, p.n, layout},
                              [&] { return PackWeights(p, scratch, threads); });
  }

  // A transposed a is packed whole, and b only block by block. So if a is much the larger, as in
  // the gradient of a tall matrix, it is quicker to compute cᵀ = bᵀ · a, and to turn that.
  static bool GainsFromSwapping(const Product& p, int threads) {
    return p.transpose_a && !p.transpose_b && p.m >= std::max(2 * p.n, threads * kPanel) &&
           p.k >= 2 * p.n;
  }

  static void RunSwapped(const Product& p, Allocator& scratch, int threads) {
    const Buffer turned = scratch.Allocate(p.n * p.m * sizeof(T));
    Product swapped = {p.type, p.n, p.m, p.k, p.b, true, p.a, false, turned.data()};
    swapped.a_pitch = p.b_pitch;
    swapped.b_pitch = p.a_pitch;
    swapped.c_pitch = p.m;
    Run(swapped, Buffer(), scratch, threads);
    constexpr int64_t kRun = 64 / sizeof(T);
    ParallelFor(threads, (p.m + kRun - 1) / kRun, kRun * p.n, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin * kRun; i < std::min(p.m, end * kRun); ++i) {
        T* c = static_cast<T*>(p.c) + i * p.c_pitch;
        const T* column = turned.data<T>() + i;
        for (int64_t j = 0; j < p.n; ++j) c[j] = (p.accumulate ? c[j] : 0) + column[j * p.m];
        Epilogue(p, c, 1, 0, p.n);
      }
    });
  }

  static void Run(const Product& p, const Buffer& packed, Allocator& scratch, int threads) {
    if (p.m * p.n * p.k == 0) {
      T* c = static_cast<T*>(p.c);
      for (int64_t i = 0; i < p.m && !p.accumulate; ++i) std::fill_n(c + i * p.c_pitch, p.n, T(0));
      return Epilogue(p, c, p.m, 0, p.n);
    }
    if (!packed && GainsFromSwapping(p, threads)) return RunSwapped(p, scratch, threads);
    const T* b = packed ? packed.data<T>() : nullptr;

    const Buffer turned = p.transpose_a ? PackTransposed(p, scratch, threads) : Buffer();
    const T* a = turned ? turned.data<T>() : static_cast<const T*>(p.a);

    // Threads divide the larger operand, so that each reads only its own range of it.
    if (p.m >= p.n || Panels(p) < threads) {
      const int64_t cost = kRows * p.n * p.k / kMultiplyAddsPerOperation;
      ParallelFor(threads, (p.m + kRows - 1) / kRows, cost, [&](int64_t begin, int64_t end) {
        RunRange(p, a, b, {begin * kRows, std::min(p.m, end * kRows)}, {0, Panels(p)}, scratch);
      });
    } else {
      const int64_t cost = std::max<int64_t>(p.m, 4) * p.k * kPanel / kMultiplyAddsPerOperation;
      ParallelFor(threads, Panels(p), cost, [&](int64_t begin, int64_t end) {
        RunRange(p, a, b, {0, p.m}, {begin, end}, scratch);
      });
    }
  }

  static void RunBatch(const Product& p, Allocator& scratch, int threads) {
    const Buffer packed =
        p.batch.b == 0 ? KeptWeights(p, p.transpose_b, scratch, threads) : Buffer();
    // Threads take whole GEMMs if there are enough of them.
    const bool whole = p.batch.count >= 2 * threads;
    const int64_t cost = p.m * p.n * p.k / kMultiplyAddsPerOperation;
    ParallelFor(whole ? threads : 1, p.batch.count, cost, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        Product one = p;
        one.a = static_cast<const T*>(p.a) + i * p.batch.a;
        one.b = static_cast<const T*>(p.b) + i * p.batch.b;
        one.c = static_cast<T*>(p.c) + i * p.batch.c;
        Run(one, packed, scratch, whole ? 1 : threads);
      }
    });
  }
};

void RunGemm(const Product& gemm, Allocator& scratch, int threads) {
  VisitAmong<float, double>(
      gemm.type, [&]<class T>(T) { Kernel<T>::RunBatch(gemm.WithPitches(), scratch, threads); });
}

void RunPacked(const Product& gemm, const Buffer& packed, Allocator& scratch, int threads) {
  VisitAmong<float, double>(
      gemm.type, [&]<class T>(T) { Kernel<T>::Run(gemm.WithPitches(), packed, scratch, threads); });
}

Buffer Packed(const Product& gemm, int slot, Allocator& scratch, int threads) {
  Buffer packed;
  VisitAmong<float, double>(gemm.type, [&]<class T>(T) {
    packed = Kernel<T>::KeptWeights(gemm.WithPitches(), slot, scratch, threads);
    if (!packed) packed = Kernel<T>::PackWeights(gemm.WithPitches(), scratch, threads);
  });
  return packed;
}

}  // namespace lodflow::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lodflow {

HWY_EXPORT(RunGemm);
HWY_EXPORT(RunPacked);
HWY_EXPORT(Packed);

Buffer PackedWeights(const Product& gemm, int slot, Allocator& scratch, int threads) {
  return HWY_DYNAMIC_DISPATCH(Packed)(gemm, slot, scratch, threads);
}

void Gemm(const Product& gemm, const Buffer& packed, Allocator& scratch, int threads) {
  HWY_DYNAMIC_DISPATCH(RunPacked)(gemm, packed, scratch, threads);
}

void Gemm(const Product& gemm, Allocator& scratch, int threads) {
  HWY_DYNAMIC_DISPATCH(RunGemm)(gemm, scratch, threads);
}

}  // namespace lodflow
#endif
