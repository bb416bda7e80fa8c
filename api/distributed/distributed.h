// What a distributed Model does that another does not.
#pragma once

#include <functional>

#include "framework/goal.h"
#include "framework/runtime/executor.h"
#include "platform/distributed/process_group.h"

namespace lodflow {

/// Joins the other ranks, and returns the options with this one's GPU and part of the cores.
Options JoinRanks(Options options);

/// Calls `step`, which trains on this rank's shards of the batches. It first checks that all ranks
/// have come with the same goal, rate and batches.
void StepInLockstep(Executor& executor, const Goal& goal, double learning_rate,
                    std::span<const Batch> batches, const std::function<void()>& step);

/// Calls `write`. For a distributed model only rank 0 does, once all ranks have come this far, and
/// they wait until it is done.
void WriteOnce(const Executor& executor, const std::function<void()>& write);

}  // namespace lodflow
