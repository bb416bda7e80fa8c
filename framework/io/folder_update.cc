#include "framework/io/folder_update.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "platform/error.h"

namespace lodflow {
namespace {

constexpr const char* kDraft = ".lodflow-draft";
constexpr const char* kPending = ".lodflow-pending";
// The two folders in either. A file in the second only stands for its name.
constexpr const char* kNew = "new";
constexpr const char* kGone = "gone";

template <class Work>
void Writing(const Path& folder, const Work& work) {
  try {
    work();
  } catch (const std::filesystem::filesystem_error& error) {
    Fail("cannot write {}: {}", folder, error.code().message());
  }
}

void WriteWhole(const Path& path, std::string_view contents) {
  FileSet file;
  file.Add(path, contents);
  file.Commit();
}

// A folder from elsewhere may hold links, and none of them is followed.
std::vector<Path> FilesUnder(const Path& folder) {
  std::vector<Path> names;
  if (!is_directory(symlink_status(folder))) return names;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (is_regular_file(entry.symlink_status())) {
      names.push_back(entry.path().lexically_relative(folder));
    }
  }
  return names;
}

}  // namespace

FolderUpdate::FolderUpdate(Path folder)
    : folder_(std::move(folder)), draft_(folder_ / kDraft), pending_(folder_ / kPending) {
  Writing(folder_, [&] { create_directories(folder_); });
  lock_ = open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  LODFLOW_CHECK(lock_ >= 0, "cannot write {}: {}", folder_, std::strerror(errno));
  // A file system that has no locks is still good for one writer.
  while (flock(lock_, LOCK_EX) != 0 && errno == EINTR) {
  }
  try {
    Writing(folder_, [&] {
      MoveIntoPlace();
      remove_all(draft_);
    });
  } catch (...) {
    close(lock_);
    throw;
  }
}

FolderUpdate::~FolderUpdate() {
  try {
    remove_all(draft_);
  } catch (const std::exception&) {
    // The next update removes it.
  }
  close(lock_);
}

void FolderUpdate::Write(const Path& name, std::string_view contents) {
  CheckPlace(name);
  WriteWhole(draft_ / kNew / name, contents);
}

void FolderUpdate::Remove(const Path& name) {
  if (is_regular_file(folder_ / name)) WriteWhole(draft_ / kGone / name, "");
}

void FolderUpdate::Commit() {
  Writing(folder_, [&] {
    rename(draft_, pending_);
    fsync(lock_);
    MoveIntoPlace();
  });
}

// Nothing may stand in the way of a move that comes after the commit.
void FolderUpdate::CheckPlace(const Path& name) const {
  const Path file = folder_ / name;
  LODFLOW_CHECK(*name.begin() != kDraft && *name.begin() != kPending,
                "cannot write {}: the name is reserved", file);
  Path above = folder_;
  std::error_code missing;
  for (const Path& part : name.parent_path()) {
    const auto status = symlink_status(above /= part, missing);
    LODFLOW_CHECK(!exists(status) || is_directory(status),
                  "cannot write {}: {} is a link or a file, not a folder", file, above);
  }
  LODFLOW_CHECK(!exists(file, missing) || is_regular_file(file),
                "cannot write {}: it is not a plain file", file);
}

void FolderUpdate::MoveIntoPlace() const {
  if (is_directory(symlink_status(pending_))) {
    for (const Path& name : FilesUnder(pending_ / kGone)) {
      CheckPlace(name);
      remove(folder_ / name);
    }
    for (const Path& name : FilesUnder(pending_ / kNew)) {
      CheckPlace(name);
      create_directories((folder_ / name).parent_path());
      rename(pending_ / kNew / name, folder_ / name);
    }
  }
  remove_all(pending_);
}

Path CurrentFile(const Path& folder, const Path& name) {
  std::error_code missing;
  const Path pending = folder / kPending;
  if (is_regular_file(pending / kNew / name, missing)) return pending / kNew / name;
  return is_regular_file(pending / kGone / name, missing) ? Path() : folder / name;
}

}  // namespace lodflow
