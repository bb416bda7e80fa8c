#include "framework/io/files.h"

#include <strings.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>

#include "platform/error.h"

namespace lodflow {

bool HasExtension(const Path& path, const char* extension) {
  return strcasecmp(path.extension().c_str(), extension) == 0;
}

std::string ReadFile(const Path& path) {
  LODFLOW_CHECK(!is_directory(path), "cannot read {}: it is a folder", path);
  std::ifstream file(path, std::ios::binary);
  LODFLOW_CHECK(file.is_open(), "cannot read {}: {}", path, std::strerror(errno));
  std::ostringstream stream(std::string(is_regular_file(path) ? file_size(path) : 0, '\0'));
  stream << file.rdbuf();
  stream.clear();
  const std::streamoff size = stream.tellp();
  std::string contents = std::move(stream).str();
  contents.resize(size);
  return contents;
}

std::string_view WithoutByteOrderMark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.starts_with(kMark) ? text.substr(kMark.size()) : text;
}

FileSet::~FileSet() {
  for (const auto& [draft, path] : drafts_) std::remove(draft.c_str());
}

void FileSet::Add(const Path& path, std::string_view contents) {
  std::error_code error;
  if (path.has_parent_path()) create_directories(path.parent_path(), error);
  LODFLOW_CHECK(!error, "cannot write {}: {}", path, error.message());
  LODFLOW_CHECK(!exists(path) || is_regular_file(path), "cannot write {}: it is not a plain file",
                path);
  const Path draft = Path(path).replace_filename(Format(".draft-{}-{}", getpid(), drafts_.size()));
  std::FILE* file = std::fopen(draft.c_str(), "wb");
  LODFLOW_CHECK(file != nullptr, "cannot write {}: {}", path, std::strerror(errno));
  drafts_.emplace_back(draft, path);
  const bool written = std::fwrite(contents.data(), 1, contents.size(), file) == contents.size() &&
                       std::fflush(file) == 0 && fsync(fileno(file)) == 0;
  const int cause = errno;
  std::fclose(file);
  LODFLOW_CHECK(written, "cannot write {}: {}", path, std::strerror(cause));
}

void FileSet::Commit() {
  for (const auto& [draft, path] : drafts_) {
    LODFLOW_CHECK(std::rename(draft.c_str(), path.c_str()) == 0, "cannot write {}: {}", path,
                  std::strerror(errno));
  }
  drafts_.clear();
}

}  // namespace lodflow
