// Options::should_stop, for a kernel on the CPU that takes many steps.
#pragma once

#include <atomic>

#include "framework/options.h"

namespace lodflow {

using StopCondition = std::function<bool()>;

/// While it lives, this is what stops the run on this thread.
class StoppableRun {
 public:
  explicit StoppableRun(const StopCondition& should_stop);
  StoppableRun(const StoppableRun&) = delete;
  StoppableRun& operator=(const StoppableRun&) = delete;
  ~StoppableRun();

 private:
  const StopCondition* outer_;
};

/// One for all the threads of a kernel. The run's own thread asks, and the others hear it from
/// that.
class StopSignal {
 public:
  /// Throws Interrupted if the run is to stop.
  void Check();

 private:
  std::atomic<bool> raised_ = false;
};

}  // namespace lodflow
