#pragma once

#include "framework/runtime/execution.h"
#include "platform/cpu/subnormals.h"

namespace lodflow {

/// What a thread needs in place while it starts, commits or resumes a run.
class Execution::OnThisThread {
 public:
  explicit OnThisThread(const Execution& run) : running_(run.device()), guard_(run.device()) {}

 private:
  DeviceContextPool::Running running_;
  DeviceGuard guard_;
  FlushSubnormals flush_;
};

}  // namespace lodflow
