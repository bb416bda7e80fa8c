#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace lodflow {

/// $LODFLOW_CACHE, or else $XDG_CACHE_HOME/lodflow, or else ~/.cache/lodflow. Empty if there is not
/// even a home.
std::filesystem::path CacheFolder();

/// Values that can be computed again, one file for each. Threads and processes may share a folder.
/// An entry that is damaged, or could not be written, is simply not found.
class DiskCache {
 public:
  /// With an empty path, nothing is kept.
  explicit DiskCache(std::filesystem::path folder = CacheFolder()) : folder_(std::move(folder)) {}

  std::optional<std::string> Find(std::string_view key) const;
  void Store(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path FileOf(std::string_view key) const;

  std::filesystem::path folder_;
};

}  // namespace lodflow
