#include "framework/io/folder_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "framework/io/writing.h"
#include "platform/error.h"

namespace lodflow {
namespace {

bool IsStillAt(int descriptor, const Path& file) {
  struct stat held = {};
  struct stat named = {};
  return fstat(descriptor, &held) == 0 && stat(file.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

}  // namespace

FolderLock::FolderLock(const Path& folder) : file_(folder / ".lodflow-lock") {
  CreateFolders(folder);
  while (true) {
    descriptor_ = open(file_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, DEFFILEMODE);
    LODFLOW_CHECK(descriptor_ >= 0, "cannot write to {}: {}", folder, std::strerror(errno));
    fchmod(descriptor_, DEFFILEMODE);  // Whoever else may write to the folder must open it too.
    if (flock(descriptor_, LOCK_EX) == 0) {
      // The writer before has removed the file that this one waited on.
      if (IsStillAt(descriptor_, file_)) return;
      flock(descriptor_, LOCK_UN);
    } else if (errno != EINTR) {
      return;  // A file system that has no locks is still good for one writer.
    }
    close(descriptor_);
  }
}

FolderLock::~FolderLock() {
  unlink(file_.c_str());
  flock(descriptor_, LOCK_UN);  // Closing would not do, if a child was forked meanwhile.
  close(descriptor_);
}

}  // namespace lodflow
