// The test program has its own operator new and posix_memalign, which a test can steer. Tensors
// reach the second one by one only with LODFLOW_EXACT_ALLOCATION.
#pragma once

#include <cstdint>

namespace lodflow::test {

struct Allocations {
  /// How many more succeed before one fails. If negative, none fails.
  int64_t left = -1;
  /// One has failed. The caching allocator asks again, so for it memory stays exhausted.
  bool exhausted = false;
  /// The memory of new tensors is filled with NaN.
  bool poisoned = false;
};

inline thread_local Allocations allocations;

}  // namespace lodflow::test
