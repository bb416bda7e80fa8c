// How grid_kernel.h and column_kernel.h, whose blocks wait for each other, fit a cell on a GPU.
#pragma once

#include "operators/recurrent/engine/job.h"

namespace lodflow::recurrent {

/// False if the cell does not fit.
struct Teams {
  explicit operator bool() const { return room > 0; }

  const void* kernel = nullptr;
  int64_t blocks = 1;  ///< In a team.
  int64_t room = 0;    ///< For so many teams at once.
  int64_t shared_bytes = 0;
  int64_t sums_pitch = 0;
  int octets = 0;
};

Teams TileTeams(const DeviceContext& device, const Job& job);
/// For so many jobs like this one.
Teams ColumnTeams(const DeviceContext& device, const Job& job, int64_t jobs);

}  // namespace lodflow::recurrent
