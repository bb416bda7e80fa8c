// What a distributed Model does besides its training steps.
#pragma once

#include <functional>

#include "framework/runtime/executor.h"
#include "platform/distributed/process_group.h"

namespace lodflow {

/// Joins the other ranks, and returns the options with this one's GPU and part of the cores.
Options JoinRanks(Options options);

/// If any rank has set a parameter or an optimizer's state, all take the values of rank 0.
void BroadcastIfEdited(Executor& executor);

/// Calls `write`. For a distributed model only rank 0 does, once all ranks have come this far, and
/// they wait until it is done.
void WriteOnce(const Executor& executor, const std::function<void()>& write);

}  // namespace lodflow
