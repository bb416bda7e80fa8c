#pragma once

#include "platform/cpu/threads.h"

namespace lodflow {

/// While it lives, this thread's ParallelFor runs on the threads of the OpenMP runtime that the
/// process has loaded, if it has one. Those spin for milliseconds after each parallel region, so
/// between two operations of a library such as PyTorch, lodflow's own would find no free core.
class OnOpenMpThreads {
 public:
  OnOpenMpThreads();
  OnOpenMpThreads(const OnOpenMpThreads&) = delete;
  OnOpenMpThreads& operator=(const OnOpenMpThreads&) = delete;
  ~OnOpenMpThreads();

  static bool IsActive();
  /// Calls `run(work, part, part + 1)` for each part, in one region of `threads` threads. It must
  /// not throw.
  static void Run(int threads, int parts, detail::RangeFunction run, const void* work);

 private:
  bool was_active_;
};

}  // namespace lodflow
