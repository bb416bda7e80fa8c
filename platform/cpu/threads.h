#pragma once

#include <cstdint>

namespace lodflow {

/// The cores that this process may use, or OMP_NUM_THREADS.
int DefaultThreads();

/// Below this much work, counted in simple operations on elements, threads cost more than they
/// save.
inline constexpr int64_t kParallelWork = 1 << 15;

namespace detail {
using RangeFunction = void (*)(const void* work, int64_t begin, int64_t end);
void RunOnThreads(int threads, int64_t count, int64_t parts, RangeFunction run, const void* work);
}  // namespace detail

/// Calls `work(begin, end)` on disjoint ranges that cover [0, count), where an item costs about
/// `cost` simple operations. If `work` throws, so does this, once all ranges have ended.
template <class Work>
void ParallelFor(int threads, int64_t count, int64_t cost, const Work& work) {
  const int64_t parts = count * cost / (kParallelWork / 2);
  if (threads == 1 || count < 2 || parts < 2) {
    if (count > 0) work(int64_t{0}, count);
    return;
  }
  const detail::RangeFunction run = [](const void* erased, int64_t begin, int64_t end) {
    (*static_cast<const Work*>(erased))(begin, end);
  };
  detail::RunOnThreads(threads, count, parts, run, &work);
}

}  // namespace lodflow
