#pragma once

#include <filesystem>

namespace lodflow {

/// `path` with a first `~` or `~user` replaced by that home folder, as a shell does it.
std::filesystem::path ExpandHome(const std::filesystem::path& path);

}  // namespace lodflow
