// ForEachRow with a larger team, for a few rows that each are a long chain of dependent steps: a
// thread block on the GPU, and still one thread on the CPU.
#pragma once

#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

#ifdef __CUDACC__

struct BlockTeam {
  static constexpr int kSize = kBlockThreads;
  int lane;

  /// How many of the workers say true. All must reach it.
  __device__ int Count(bool condition) const { return __syncthreads_count(condition); }
  __device__ void Sync() const { __syncthreads(); }
  /// Memory for so many values that the workers can share quickly, or else `slow`.
  __device__ double* Quick(int64_t count, double* slow) const {
    constexpr int kRoom = 2048;
    __shared__ double shared[kRoom];
    return count <= kRoom ? shared : slow;
  }
};

template <class Body>
struct BlockBody {
  Body body;
  __device__ void operator()(int64_t i) const {
    body(i / BlockTeam::kSize, BlockTeam{static_cast<int>(threadIdx.x)});
  }
};

template <class Body>
void ForEachLongRow(DeviceContext& device, int64_t rows, int64_t /*cost*/, const Body& body) {
  ForEach(device, rows * BlockTeam::kSize, BlockBody<Body>{body});
}

#else

struct BlockTeam : Team {
  static int Count(bool condition) { return condition ? 1 : 0; }
  static double* Quick(int64_t /*count*/, double* slow) { return slow; }
};

template <class Body>
void ForEachLongRow(DeviceContext& device, int64_t rows, int64_t cost, const Body& body) {
  ForEachRow(device, rows, cost, [&](int64_t row, Team /*team*/) { body(row, BlockTeam{}); });
}

#endif

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
