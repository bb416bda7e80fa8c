// ForEach and ForEachRow, with the body compiled a second time for AVX2 and the choice made at run
// time (function multiversioning). The rest of the library is built for any x86-64 processor.
//
// Each use adds to the time of a build, so these are for bodies that measure faster with them, as
// the optimizers do. The second version has no fused multiply-add and reorders no sum, so both give
// the same bits.
#pragma once

#include <cstdint>

#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

#if defined(__x86_64__) && !defined(__CUDACC__)

template <class Body, class... Arguments>
[[gnu::target("avx2"), gnu::flatten]] void RunWithAvx2(int64_t begin, int64_t end, const Body body,
                                                       Arguments... arguments) {
  LODFLOW_INDEPENDENT
  for (int64_t i = begin; i < end; ++i) body(i, arguments...);
}

/// Does nothing, and returns false, if the processor has no AVX2.
template <class Body>
bool TryForEachWide(DeviceContext& device, int64_t count, const Body& body) {
  if (!__builtin_cpu_supports("avx2")) return false;
  ParallelFor(device.threads, count, 1,
              [&](int64_t begin, int64_t end) { RunWithAvx2(begin, end, body); });
  return true;
}

template <class Body>
void ForEachRowWide(DeviceContext& device, int64_t rows, int64_t cost, const Body& body) {
  if (!__builtin_cpu_supports("avx2")) return ForEachRow(device, rows, cost, body);
  ParallelFor(device.threads, rows, cost,
              [&](int64_t begin, int64_t end) { RunWithAvx2(begin, end, body, Team{}); });
}

#else

template <class Body>
bool TryForEachWide(DeviceContext& /*device*/, int64_t /*count*/, const Body& /*body*/) {
  return false;
}

template <class Body>
void ForEachRowWide(DeviceContext& device, int64_t rows, int64_t cost, const Body& body) {
  ForEachRow(device, rows, cost, body);
}

#endif

template <class Body>
void ForEachWide(DeviceContext& device, int64_t count, const Body& body) {
  if (!TryForEachWide(device, count, body)) ForEach(device, count, body);
}

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
