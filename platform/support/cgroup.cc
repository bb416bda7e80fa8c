#include "platform/support/cgroup.h"

#include <algorithm>
#include <fstream>
#include <string>

namespace lodflow {
namespace {

using Path = std::filesystem::path;

// No limit is written as "max" or -1.
std::optional<int64_t> ReadLimit(std::istream&& text) {
  int64_t limit = 0;
  return text >> limit && limit >= 0 ? std::optional(limit) : std::nullopt;
}

std::optional<double> ReadCores(const Path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

template <class T>
void Tighten(std::optional<T>& limit, std::optional<T> other) {
  if (other) limit = std::min(limit.value_or(*other), *other);
}

void AddLimitsOf(const Path& group, CgroupLimits& limits) {
  Tighten(limits.cores, ReadCores(group));
  Tighten(limits.memory_bytes, ReadLimit(std::ifstream(group / "memory.max")));
  Tighten(limits.memory_bytes, ReadLimit(std::ifstream(group / "memory.limit_in_bytes")));
  Tighten(limits.swap_bytes, ReadLimit(std::ifstream(group / "memory.swap.max")));
}

}  // namespace

// Each line is "id:controllers:/group". Version 2 has one hierarchy, and names no controllers. A
// container may have its own group mounted as the top, and then has no folders below.
CgroupLimits ReadCgroupLimits(const Path& root) {
  CgroupLimits limits;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(lines, id, ':') &&
                                           std::getline(lines, controllers, ':') &&
                                           std::getline(lines, group);) {
    if (!controllers.empty() && controllers != "memory" && controllers != "cpu" &&
        controllers != "cpu,cpuacct") {
      continue;
    }
    Path folder = root / "sys/fs/cgroup" / controllers;
    AddLimitsOf(folder, limits);
    for (const Path& name : Path(group).relative_path()) AddLimitsOf(folder /= name, limits);
  }
  return limits;
}

}  // namespace lodflow
