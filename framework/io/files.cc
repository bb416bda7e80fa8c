#include "framework/io/files.h"

#include <strings.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "framework/io/reading.h"
#include "platform/error.h"

namespace lodflow {

bool HasExtension(const Path& path, const char* extension) {
  return strcasecmp(path.extension().c_str(), extension) == 0;
}

std::string ReadFile(const Path& path) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"),
                                                             std::fclose);
  LODFLOW_CHECK(file != nullptr, "cannot read {}: {}", path, std::strerror(errno));
  LODFLOW_CHECK(!is_directory(path), "cannot read {}: it is a folder", path);
  return Within(Format("cannot read {}", path), [&] {
    constexpr size_t kPiece = size_t{1} << 16;
    const size_t known = is_regular_file(path) ? file_size(path) : 0;  // A pipe has no size.
    CheckFileSize(known);
    std::string contents;
    for (size_t wanted = known + 1; std::feof(file.get()) == 0; wanted = kPiece) {
      const size_t size = contents.size();
      contents.resize(size + wanted);
      contents.resize(size + std::fread(&contents[size], 1, wanted, file.get()));
      LODFLOW_CHECK(std::ferror(file.get()) == 0, "{}", std::strerror(errno));
      CheckFileSize(contents.size());
    }
    CheckIsNoLfsPointer(contents);
    return contents;
  });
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
  static std::atomic<int64_t> count = 0;  // Other threads may write to the same folder.
  const Path draft = Path(path).replace_filename(Format(".draft-{}-{}", getpid(), count++));
  drafts_.emplace_back(draft, path);
  std::FILE* file = std::fopen(draft.c_str(), "wb");
  LODFLOW_CHECK(file != nullptr, "cannot write {}: {}", path, std::strerror(errno));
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
