// Occupancy of the persistent kernels in grid_kernel.h and column_kernel.h: how many blocks a cell
// needs in a group, and how many such groups are resident at once.
#pragma once

#include "operators/recurrent/engine/job.h"

namespace lodflow::recurrent {

/// Converts to false if the cell does not fit.
struct BlockGroups {
  explicit operator bool() const { return capacity > 0; }

  const void* kernel = nullptr;
  int64_t blocks = 1;    ///< In a block group.
  int64_t capacity = 0;  ///< How many groups are resident at once.
  int64_t shared_bytes = 0;
  int64_t sums_pitch = 0;
  int unit_groups = 0;
  bool on_tensor_cores = false;
};

/// For jobs whose longest sequence has so many steps.
BlockGroups GridGroups(const DeviceContext& device, std::span<const Job> jobs, int64_t steps);
/// For so many jobs like this one.
BlockGroups ColumnGroups(const DeviceContext& device, const Job& job, int64_t jobs);

}  // namespace lodflow::recurrent
