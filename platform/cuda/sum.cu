#include <algorithm>
#include <bit>

#include "platform/cuda/primitives.h"

#include "platform/for_each.h"

namespace lodflow::cuda {
namespace {

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// out[outer, parts, inner] = the sums of `parts` stretches of the axis. A block takes blockDim.x
// columns of one stretch, and its blockDim.y rows of threads meet in shared memory.
template <class T>
__global__ void SumKernel(const T* in, AxisSplit axis, int64_t parts, int64_t tiles, T scale,
                          T* out) {
  __shared__ T sums[kBlockThreads];
  const int64_t column = blockIdx.x % tiles * blockDim.x + threadIdx.x;
  const int64_t stretch = blockIdx.x / tiles;
  const int64_t outer = stretch / parts;
  const int64_t part = stretch % parts;
  const int64_t end = column < axis.inner ? axis.count * (part + 1) / parts : 0;
  T sum = 0;
  for (int64_t row = axis.count * part / parts + threadIdx.y; row < end; row += blockDim.y) {
    sum += in[(outer * axis.count + row) * axis.inner + column];
  }
  const unsigned me = threadIdx.y * blockDim.x + threadIdx.x;
  sums[me] = sum;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.y < half) sums[me] += sums[me + half * blockDim.x];
  }
  if (threadIdx.y == 0 && column < axis.inner) {
    out[stretch * axis.inner + column] = sums[me] * scale;
  }
}

template <class T>
void Sum(DeviceContext& device, const T* in, AxisSplit axis, T scale, T* out) {
  if (axis.outer * axis.inner == 0) return;
  constexpr int64_t kRowsPerThread = 32;
  constexpr int64_t kEnoughBlocks = 1024;
  const auto columns = std::bit_ceil<unsigned>(std::min<int64_t>(axis.inner, Team::kSize));
  const auto rows = std::bit_ceil<unsigned>(std::min<int64_t>(axis.count, kBlockThreads / columns));
  const int64_t tiles = DivideUp(axis.inner, columns);
  const int64_t blocks = axis.outer * tiles;
  const auto launch = [&](int64_t parts, T factor, T* to) {
    SumKernel<<<blocks * parts, dim3(columns, rows), 0, StreamOf(device)>>>(in, axis, parts, tiles,
                                                                            factor, to);
    CheckLaunch();
  };
  const int64_t parts = std::min(axis.count / (rows * kRowsPerThread), kEnoughBlocks / blocks);
  if (parts < 2) return launch(1, scale, out);
  const Buffer partial = device.allocator().Allocate(axis.outer * parts * axis.inner * sizeof(T));
  launch(parts, 1, partial.data<T>());
  Sum(device, partial.data<T>(), {axis.outer, parts, axis.inner}, scale, out);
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
