#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace lodflow {

/// $LODFLOW_CACHE, or else $XDG_CACHE_HOME/lodflow, or else ~/.cache/lodflow. Empty if there is not
/// even a home.
std::filesystem::path CacheFolder();

/// Values that can be computed again, one file for each. Threads and processes may share a folder.
/// An entry that is damaged, or could not be written, is simply not found. When the entries
/// outgrow `most_bytes`, those that were used longest ago go.
class DiskCache {
 public:
  /// With an empty path, nothing is kept.
  explicit DiskCache(std::filesystem::path folder = CacheFolder(), uintmax_t most_bytes = 256 << 20)
      : folder_(std::move(folder)), most_bytes_(most_bytes) {}

  std::optional<std::string> Find(std::string_view key) const;
  void Store(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path FileOf(std::string_view key) const;
  void Evict() const;

  std::filesystem::path folder_;
  uintmax_t most_bytes_;
};

}  // namespace lodflow
