#pragma once

#include <atomic>
#include <cstdint>

#include "platform/place.h"

namespace lodflow {

/// For tests, which cannot make CUDA run out of memory at will. If this is set, an Allocator asks
/// it before the system, and takes a yes for a lack of memory.
extern std::atomic<bool (*)(Place place, int64_t bytes)> refuses_memory;

}  // namespace lodflow
