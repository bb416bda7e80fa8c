// The cores that this process may use.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lodflow {

/// Their numbers, in order.
std::vector<int64_t> UsableCores();

/// Lets the calling thread run on any of these.
void RunOnCores(std::span<const int64_t> cores);

/// How many threads to run on `cores` cores: no more than OMP_NUM_THREADS, or than a container's
/// quota can keep busy if it is divided among so many `processes`.
int ThreadsFor(double cores, int processes);

}  // namespace lodflow
