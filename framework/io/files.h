#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace lodflow {

using Path = std::filesystem::path;

/// In either case: "A.JSON" has the extension ".json".
bool HasExtension(const Path& path, const char* extension);

/// The folder that holds `file`, which is "." for a bare name.
Path FolderOf(const Path& file);

std::string ReadFile(const Path& path);
/// Replaces the file in one step, as ReplaceFile does.
void WriteFile(const Path& path, std::string_view contents);

/// `text` without the byte-order mark that some editors put first.
std::string_view WithoutByteOrderMark(std::string_view text);

}  // namespace lodflow
