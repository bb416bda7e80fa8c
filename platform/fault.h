#pragma once

#include <cstdint>

#include "platform/host_device.h"

namespace lodflow {

/// The first bad value that a run's kernels met. A kernel cannot throw, so it records the value
/// here, in its own device's memory, and goes on safely.
struct Fault {
  int raised = 0;
  const void* site = nullptr;    ///< Tells the host which operator it was.
  const char* format = nullptr;  ///< The host's message, with {0} for `value` and {1} for `bound`.
  int64_t value = 0;
  int64_t bound = 0;
};

/// What a kernel's lambda captures to report a Fault.
struct FaultReporter {
  Fault* fault;
  const void* site;
  const char* format;

  LODFLOW_HOST_DEVICE void Raise(int64_t value, int64_t bound) const {
#ifdef __CUDA_ARCH__
    if (atomicExch(&fault->raised, 1) != 0) return;
#else
    if (__atomic_exchange_n(&fault->raised, 1, __ATOMIC_RELAXED) != 0) return;
#endif
    fault->site = site;
    fault->format = format;
    fault->value = value;
    fault->bound = bound;
  }

  /// Whether 0 <= index < size. Raises the fault if not.
  LODFLOW_HOST_DEVICE bool InRange(int64_t index, int64_t size) const {
    if (index >= 0 && index < size) return true;
    Raise(index, size);
    return false;
  }
};

}  // namespace lodflow
