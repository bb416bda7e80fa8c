#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lodflow {

using Path = std::filesystem::path;

/// In either case: "A.JSON" has the extension ".json".
bool HasExtension(const Path& path, const char* extension);

std::string ReadFile(const Path& path);

/// `text` without the byte-order mark that some editors put first.
std::string_view WithoutByteOrderMark(std::string_view text);

/// Files that replace their predecessors only once all of them have been written in full.
class FileSet {
 public:
  FileSet() = default;
  FileSet(const FileSet&) = delete;
  FileSet& operator=(const FileSet&) = delete;
  /// Removes what was not committed.
  ~FileSet();

  /// Writes a draft, creating folders as needed.
  void Add(const Path& path, std::string_view contents);
  void Commit();

 private:
  std::vector<std::pair<Path, Path>> drafts_;
};

}  // namespace lodflow
