#pragma once

#include <filesystem>
#include <string_view>

namespace lodflow {

/// Loads a shared library for good, which runs its registrations.
void LoadLibrary(const std::filesystem::path& path);

/// The path of `name` in the folder that holds liblodflow.so.
std::filesystem::path BesideCoreLibrary(std::string_view name);

}  // namespace lodflow
