// The GPU's version of platform/for_each.h. Include that file, not this one.
#pragma once

#include <algorithm>
#include <cstdint>

#include "platform/cuda/check.h"
#include "platform/device_context.h"
#include "platform/host_device.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

inline constexpr bool kOnGpu = true;
inline constexpr int kBlockThreads = 256;
inline constexpr int kStripWidth = 1;

inline cudaStream_t StreamOf(const DeviceContext& device) {
  return static_cast<cudaStream_t>(device.stream());
}

// As a grid constant, a body that indexes one of its arrays is not copied to local memory first.
template <class Body>
__global__ void ForEachKernel(int64_t count, const __grid_constant__ Body body) {
  const int64_t stride = int64_t{gridDim.x} * kBlockThreads;
  for (int64_t i = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; i < count; i += stride) {
    body(i);
  }
}

template <class Body>
void ForEach(DeviceContext& device, int64_t count, const Body& body) {
  if (count == 0) return;
  constexpr int64_t kMaxBlocks = 1 << 16;
  const auto blocks = static_cast<unsigned>(std::min((count - 1) / kBlockThreads + 1, kMaxBlocks));
  ForEachKernel<<<blocks, kBlockThreads, 0, StreamOf(device)>>>(count, body);
  CheckLaunch();
}

struct Team {
  static constexpr int kSize = 32;
  int lane;

  template <class T, class Combine>
  __device__ T Reduce(T value, const Combine& combine) const {
    static_assert(sizeof(T) % sizeof(int) == 0);
    for (int distance = kSize / 2; distance > 0; distance /= 2) {
      int words[sizeof(T) / sizeof(int)];
      memcpy(words, &value, sizeof value);
      for (int& word : words) word = __shfl_xor_sync(~0U, word, distance);
      T other;
      memcpy(&other, words, sizeof other);
      // Both partners combine in one order, so that they agree even on NaN.
      value = (lane & distance) == 0 ? combine(value, other) : combine(other, value);
    }
    return value;
  }
  template <class T>
  __device__ T Sum(T value) const {
    return Reduce(value, [](T a, T b) { return a + b; });
  }
  __device__ void Sync() const { __syncwarp(); }
};

template <class Body>
struct StripBody {
  int64_t columns;
  Body body;
  __device__ void operator()(int64_t i) const { body(i / columns, i % columns, 1); }
};

template <class Body>
void ForEachStrip(DeviceContext& device, int64_t items, int64_t columns, int64_t /*depth*/,
                  const Body& body) {
  ForEach(device, items * columns, StripBody<Body>{columns, body});
}

template <class Body>
struct RowBody {
  Body body;
  __device__ void operator()(int64_t i) const {
    body(i / Team::kSize, Team{static_cast<int>(i % Team::kSize)});
  }
};

template <class Body>
void ForEachRow(DeviceContext& device, int64_t rows, int64_t /*cost*/, const Body& body) {
  ForEach(device, rows * Team::kSize, RowBody<Body>{body});
}

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
