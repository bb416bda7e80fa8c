// Sums over an axis, by a tree reduction in each block and a last-block reduction across blocks.
#include <algorithm>
#include <bit>

#include "platform/cuda/last_block.h"
#include "platform/cuda/primitives.h"

#include "platform/divide_up.h"
#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

// The sum of some rows of a column, in the threads with threadIdx.y 0. A block takes blockDim.x
// columns, and its blockDim.y rows of threads meet in shared memory.
template <class T>
__device__ T SumColumn(const T* top, int64_t rows, int64_t pitch) {
  __shared__ T sums[kBlockThreads];
  // Rows are added in T a few at a time, and those subtotals in double.
  const int64_t at_once = 32 * blockDim.y;
  double total = 0;
  for (int64_t first = threadIdx.y; first < rows; first += at_once) {
    const int64_t end = first + at_once < rows ? first + at_once : rows;
    T sum = 0;
#pragma unroll 16
    for (int64_t row = first; row < end; row += blockDim.y) sum += __ldcg(top + row * pitch);
    total += sum;
  }
  const unsigned me = threadIdx.y * blockDim.x + threadIdx.x;
  sums[me] = static_cast<T>(total);
  for (unsigned stride = blockDim.y / 2; stride > 0; stride /= 2) {
    __syncthreads();
    if (threadIdx.y < stride) sums[me] += sums[me + stride * blockDim.x];
  }
  return sums[me];
}

// blockIdx.y is a split of the axis. With several, `partial` is [outer, splits, inner].
template <class T>
__global__ void SumKernel(const T* in, AxisSplit axis, int64_t tiles, T scale, T* out, T* partial,
                          unsigned* counters) {
  const int64_t outer = blockIdx.x / tiles;
  const int64_t column = blockIdx.x % tiles * blockDim.x + threadIdx.x;
  const bool real = column < axis.inner;
  const bool writes = real && threadIdx.y == 0;
  const int64_t first = axis.count * blockIdx.y / gridDim.y;
  const int64_t end = axis.count * (blockIdx.y + 1) / gridDim.y;
  T sum = SumColumn(in + (outer * axis.count + first) * axis.inner + column, real ? end - first : 0,
                    axis.inner);
  if (gridDim.y > 1) {
    partial += outer * gridDim.y * axis.inner + column;
    if (writes) partial[blockIdx.y * axis.inner] = sum;
    if (!IsLastBlock(counters + blockIdx.x, gridDim.y)) return;
    sum = SumColumn(partial, real ? gridDim.y : 0, axis.inner);
  }
  if (writes) out[outer * axis.inner + column] = sum * scale;
}

template <class T>
void Sum(DeviceContext& device, const T* in, AxisSplit axis, T scale, T* out) {
  if (axis.outer * axis.inner == 0) return;
  constexpr int64_t kRowsPerThread = 16;
  constexpr int64_t kEnoughBlocks = 1024;
  static_assert(kEnoughBlocks <= kCounters);
  const auto columns = std::bit_ceil<unsigned>(std::min<int64_t>(axis.inner, Team::kSize));
  const auto rows = std::bit_ceil<unsigned>(std::min<int64_t>(axis.count, kBlockThreads / columns));
  const int64_t tiles = DivideUp(axis.inner, columns);
  const int64_t blocks = axis.outer * tiles;
  const int64_t splits =
      std::max<int64_t>(std::min(axis.count / (rows * kRowsPerThread), kEnoughBlocks / blocks), 1);
  const Buffer partial =
      splits > 1 ? device.allocator().Allocate(axis.outer * splits * axis.inner * sizeof(T))
                 : Buffer();
  SumKernel<<<dim3(blocks, splits), dim3(columns, rows), 0, StreamOf(device)>>>(
      in, axis, tiles, scale, out, partial ? partial.data<T>() : nullptr, CountersOf(device));
  CheckLaunch();
}

template <class T>
void AddAs(DeviceContext& device, const T* a, const T* b, T* out, int64_t count) {
  ForEach(
      device, count, LODFLOW_LAMBDA(int64_t i) { out[i] = a[i] + b[i]; });
}

}  // namespace

void Add(DeviceContext& device, DataType type, const void* a, const void* b, void* out,
         int64_t count) {
  VisitAmong<LODFLOW_NUMBER_TYPES>(type, [&]<class T>(T) {
    AddAs(device, static_cast<const T*>(a), static_cast<const T*>(b), static_cast<T*>(out), count);
  });
}

void SumAxis(DeviceContext& device, DataType type, const void* in, AxisSplit axis, double scale,
             void* out) {
  VisitAmong<float, double>(type, [&]<class T>(T) {
    Sum(device, static_cast<const T*>(in), axis, static_cast<T>(scale), static_cast<T*>(out));
  });
}

}  // namespace lodflow::cuda
