// The limits that a container, systemd or Slurm sets through Linux's control groups, of either
// version. A group is bound by the limits of all groups above it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace lodflow {

struct CgroupLimits {
  /// The quota of CPU time, as a number of busy cores.
  std::optional<double> cores;
  std::optional<int64_t> memory_bytes;
  std::optional<int64_t> swap_bytes;
};

/// Those of this process, if `root` is that of the file system.
CgroupLimits ReadCgroupLimits(const std::filesystem::path& root = "/");

}  // namespace lodflow
