// The tiled GEMM and the row loops that flash attention is written in. A ThreadBlock works through
// one task in square tiles that stay in fast memory. It is a thread on the CPU, and a block of
// threads on the GPU. All its members must make the same calls, and each call sees what the earlier
// ones wrote.
#pragma once

#include <atomic>

#include "platform/cpu/gemm.h"
#include "platform/for_each.h"

#ifdef __CUDACC__
#include "platform/cuda/mma_tile.h"
#endif

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// Rows that are `pitch` apart.
template <class T>
struct Matrix {
  T* data;
  int64_t pitch;
  bool transposed = false;

  LODFLOW_DEVICE T* operator[](int64_t row) const { return data + row * pitch; }
  LODFLOW_DEVICE Matrix From(int64_t row, int64_t column = 0) const {
    return {data != nullptr ? data + row * pitch + column : nullptr, pitch};
  }
  LODFLOW_DEVICE Matrix Transposed() const { return {data, pitch, true}; }
};

/// The side of a tile.
template <class T>
inline constexpr int64_t kTileSide = kOnGpu ? 256 / sizeof(T) : 128;

/// What a ThreadBlock keeps in fast memory.
template <class T>
struct SharedTiles {
  /// Keeps a column from falling into one bank of shared memory, or one set of a cache.
  static constexpr int64_t kPitch = kTileSide<T> + (kOnGpu ? 1 : 16);

  LODFLOW_DEVICE Matrix<T> Tile(int index) { return {tiles[index], kPitch}; }

  T tiles[2][kTileSide<T> * kPitch];
  T vectors[2][kTileSide<T>];
};

#ifndef __CUDACC__

template <class T>
struct ThreadBlock {
  SharedTiles<T>& shared;
  Allocator& allocator;

  /// Calls `visit(row, team)` for each row.
  template <class Visit>
  void ForEachRow(int64_t rows, const Visit& visit) const {
    for (int64_t row = 0; row < rows; ++row) visit(row, Team{});
  }

  /// Whether a[m, n] holds neither NaN nor infinity.
  bool IsFinite(int64_t m, int64_t n, Matrix<const T> a) const {
    T zero = 0;
    for (int64_t row = 0; row < m; ++row) {
      const T* values = a[row];
#pragma omp simd reduction(+ : zero)
      for (int64_t j = 0; j < n; ++j) zero += values[j] * 0;
    }
    return zero == 0;
  }

  /// c[m, n] = a[m, k] · b[k, n], or += if `accumulate`. m is at most a tile's side.
  template <class A, class B>
  void Multiply(int64_t m, int64_t n, int64_t k, Matrix<A> a, Matrix<B> b, Matrix<T> c,
                bool accumulate) const {
    Product gemm = {kTypeOf<T>, m, n, k, a.data, a.transposed, b.data, b.transposed, c.data};
    gemm.accumulate = accumulate;
    gemm.a_pitch = a.pitch;
    gemm.b_pitch = b.pitch;
    gemm.c_pitch = c.pitch;
    Gemm(gemm, allocator, 1);
  }
};

/// Calls `body(task, block)` for each task. They may differ much in size, and together cost about
/// `cost` simple operations.
template <class T, class Body>
void ForEachTask(DeviceContext& device, int64_t tasks, int64_t cost, const Body& body) {
  std::atomic<int64_t> next = 0;
  ParallelFor(device.threads, device.threads, cost / device.threads, [&](int64_t, int64_t) {
    SharedTiles<T> shared;
    const ThreadBlock<T> block = {shared, device.allocator()};
    for (int64_t task = next++; task < tasks; task = next++) body(task, block);
  });
}

#else

/// A GEMM stages its operands in shared memory, as panels of this many values of k.
inline constexpr int kPanelDepth = 16;

/// A thread's registers of the sums for one tile. These use the ordinary multipliers: the threads
/// form a square, and each has kEach × kEach sums.
template <class T, class Operand>
struct TileSums {
  static constexpr int kSquare = 16;
  static constexpr int kEach = kTileSide<T> / kSquare;
  static constexpr int kCount = kEach * kEach;
  static_assert(kSquare * kSquare == kBlockThreads);
  using Element = T;
  using Panel = Element[kPanelDepth][kTileSide<T> + 1];

  /// Where sum i is in the tile.
  __device__ int Row(int i) const { return y + i / kEach * kSquare; }
  __device__ int Column(int i) const { return x + i % kEach * kSquare; }
  __device__ T operator[](int i) const { return sums[i]; }

  /// Adds leftᵀ · right.
  __device__ void Add(const Panel& left, const Panel& right) {
#pragma unroll
    for (int k = 0; k < kPanelDepth; ++k) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] += left[k][Row(i)] * right[k][Column(i)];
    }
  }

  int y = threadIdx.x / kSquare;
  int x = threadIdx.x % kSquare;
  T sums[kCount] = {};
};

#if __CUDA_ARCH__ >= 800

/// The same on tensor cores, where the GPU has them. Each warp has 16 rows and half of the columns.
template <>
struct TileSums<float, cuda::Tf32> {
  using Mma = cuda::MmaTile<cuda::Tf32>;
  static constexpr int kWarpColumns = kTileSide<float> / 2;
  static constexpr int kFragments = kWarpColumns / Mma::kColumns;
  static constexpr int kCount = 4 * kFragments;
  static_assert(kCount * kBlockThreads == kTileSide<float> * kTileSide<float>);
  static_assert(kPanelDepth == Mma::kDepth);
  using Element = cuda::Tf32;
  /// A fragment's lanes read 8 neighbours in each of 4 rows that are 4 apart. With this pitch those
  /// are 32 different banks.
  using Panel = Element[kPanelDepth][kTileSide<float> + 2];

  __device__ static int Lane() { return threadIdx.x % Team::kSize; }
  __device__ static int Top() { return threadIdx.x / Team::kSize / 2 * Mma::kRows; }
  __device__ static int Left(int fragment) {
    return threadIdx.x / Team::kSize % 2 * kWarpColumns + fragment * Mma::kColumns;
  }
  __device__ static int Row(int i) { return Top() + Mma::Sums::Row(Lane(), i % 4); }
  __device__ static int Column(int i) { return Left(i / 4) + Mma::Sums::Column(Lane(), i % 4); }
  __device__ float operator[](int i) const { return sums[i / 4].values[i % 4]; }

  __device__ void Add(const Panel& left, const Panel& right) {
    Mma::Left a;
    a.Load(Lane(), [&](int row, int k) { return left[k][Top() + row]; });
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      Mma::Right b;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        b.values[k] = right[Mma::FirstK(Lane()) + k][Left(j) + Mma::Right::Column(Lane())];
      }
      Mma::MultiplyAdd(a, b, sums[j], sums[j]);
    }
  }

  Mma::Sums sums[kFragments] = {};
};

#endif

template <class T, class Operand>
struct ThreadBlock {
  static constexpr int kSide = kTileSide<T>;
  using Sums = TileSums<T, Operand>;
  using Panel = typename Sums::Panel;

  SharedTiles<T>& shared;
  Panel& left;
  Panel& right;

  template <class Visit>
  __device__ void ForEachRow(int64_t rows, const Visit& visit) const {
    const Team team = {static_cast<int>(threadIdx.x % Team::kSize)};
    for (int64_t row = threadIdx.x / Team::kSize; row < rows; row += kBlockThreads / Team::kSize) {
      visit(row, team);
    }
    __syncthreads();
  }

  __device__ bool IsFinite(int64_t m, int64_t n, Matrix<const T> a) const {
    T zero = 0;
    for (int64_t row = threadIdx.x / Team::kSize; row < m; row += kBlockThreads / Team::kSize) {
      for (int64_t j = threadIdx.x % Team::kSize; j < n; j += Team::kSize) zero += a[row][j] * 0;
    }
    return __syncthreads_and(zero == 0) != 0;
  }

  // panel[k][x] is element (first_k + k, first_x + x) of an operand of `depth` × `width`, or zero
  // outside it. Neighbouring threads read neighbouring addresses.
  __device__ static void Stage(Panel& panel, const T* data, int64_t pitch, bool along_k,
                               int64_t first_k, int64_t depth, int64_t first_x, int64_t width) {
    for (int i = threadIdx.x; i < kPanelDepth * kSide; i += kBlockThreads) {
      const int k = along_k ? i % kPanelDepth : i / kSide;
      const int x = along_k ? i / kPanelDepth : i % kSide;
      const int64_t at =
          along_k ? (first_x + x) * pitch + first_k + k : (first_k + k) * pitch + first_x + x;
      panel[k][x] =
          typename Sums::Element(first_k + k < depth && first_x + x < width ? data[at] : T(0));
    }
  }

  template <class A, class B>
  __device__ void Multiply(int64_t m, int64_t n, int64_t k, Matrix<A> a, Matrix<B> b, Matrix<T> c,
                           bool accumulate) const {
    for (int64_t first_column = 0; first_column < n; first_column += kSide) {
      Sums sums;
      for (int64_t first_k = 0; first_k < k; first_k += kPanelDepth) {
        Stage(left, a.data, a.pitch, !a.transposed, first_k, k, 0, m);
        Stage(right, b.data, b.pitch, b.transposed, first_k, k, first_column, n);
        __syncthreads();
        sums.Add(left, right);
        __syncthreads();
      }
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) {
        const int64_t row = sums.Row(i);
        const int64_t column = first_column + sums.Column(i);
        if (row >= m || column >= n) continue;
        c[row][column] = (accumulate ? c[row][column] : T(0)) + sums[i];
      }
    }
    __syncthreads();
  }
};

template <class T, class Operand, class Body>
__global__ void __launch_bounds__(kBlockThreads) ForEachTaskKernel(int64_t tasks, Body body) {
  __shared__ SharedTiles<T> shared;
  __shared__ typename ThreadBlock<T, Operand>::Panel panels[2];
  const ThreadBlock<T, Operand> block = {shared, panels[0], panels[1]};
  for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) body(task, block);
}

template <class T, class Body>
void ForEachTask(DeviceContext& device, int64_t tasks, int64_t /*cost*/, const Body& body) {
  if (tasks == 0) return;
  const auto blocks = static_cast<unsigned>(std::min<int64_t>(tasks, 1 << 20));
  auto* kernel = ForEachTaskKernel<T, T, Body>;
  if constexpr (std::is_same_v<T, float>) {
    if (device.PrecisionOf(kTypeOf<T>).Rounds()) {
      kernel = ForEachTaskKernel<T, cuda::Tf32, Body>;
    }
  }
  kernel<<<blocks, kBlockThreads, 0, StreamOf(device)>>>(tasks, body);
  CheckLaunch();
}

#endif

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
