// Grouped launches, as in a grouped GEMM. Small work on a GPU takes less time than its launch, so
// it pays to launch several pieces at once.
#pragma once

#include "platform/device_context.h"

namespace lodflow {

/// A DeviceContext that can hold work back. See GroupedLaunch.
class LaunchQueue {
 public:
  virtual void Hold() = 0;
  /// Launches or drops what was held back.
  virtual void Release(bool launch) = 0;

 protected:
  ~LaunchQueue() = default;
};

/// Calls `work`, and lets the device merge or overlap the GEMMs, sums and copies that it asks
/// for. None of those may touch what another writes, and their memory must outlast this call. Only
/// a Zero may come before a GEMM that adds to it.
template <class Work>
void GroupedLaunch(DeviceContext& device, const Work& work) {
  auto* merging = device.place().is_host() ? nullptr : dynamic_cast<LaunchQueue*>(&device);
  if (merging == nullptr) return work();
  merging->Hold();
  try {
    work();
  } catch (...) {
    merging->Release(false);
    throw;
  }
  merging->Release(true);
}

}  // namespace lodflow
