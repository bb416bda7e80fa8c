// ForEachWide and ForEachRowWide, for an operator that a step runs once for each parameter. Inside
// a GroupedLaunch on a GPU, the loops with one kind of body share their launches, as in a
// multi-tensor optimizer. A loop runs after those of a lower `wave`.
#pragma once

#include "platform/for_each_wide.h"

#ifdef __CUDACC__
#include "platform/cuda/loop_queue.h"
#endif

namespace lodflow {
inline namespace LODFLOW_TARGET {

#ifdef __CUDACC__

template <class Body>
struct CountedLoop {
  int64_t count;
  Body body;
};

template <class Body>
__global__ void LoopGroupKernel(const __grid_constant__ cuda::LoopGroup group) {
  constexpr int kIterations = cuda::LoopGroup::kBlockIterations;
  int k = 0;
  while (group.ends[k] <= blockIdx.x) ++k;
  const CountedLoop<Body> loop = reinterpret_cast<const CountedLoop<Body>*>(group.loops)[k];
  const int64_t first = int64_t{blockIdx.x - (k > 0 ? group.ends[k - 1] : 0)} * kIterations;
  const int64_t end = min(loop.count, first + kIterations);
  for (int64_t i = first + threadIdx.x; i < end; i += cuda::LoopGroup::kThreads) loop.body(i);
}

template <class Body>
void GroupedForEach(DeviceContext& device, int64_t count, const Body& body, int wave = 0) {
  const CountedLoop<Body> loop = {count, body};
  if (count > 0)
    cuda::Queue(device, {LoopGroupKernel<Body>, wave, count, std::as_bytes(std::span(&loop, 1))});
}

template <class Body>
void GroupedForEachRow(DeviceContext& device, int64_t rows, int64_t /*cost*/, const Body& body) {
  GroupedForEach(device, rows * Team::kSize, RowBody<Body>{body});
}

#else

template <class Body>
void GroupedForEach(DeviceContext& device, int64_t count, const Body& body, int /*wave*/ = 0) {
  ForEachWide(device, count, body);
}

template <class Body>
void GroupedForEachRow(DeviceContext& device, int64_t rows, int64_t cost, const Body& body) {
  ForEachRowWide(device, rows, cost, body);
}

#endif

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
