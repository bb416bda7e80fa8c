#pragma once

#include "framework/io/files.h"

namespace lodflow {

/// Makes the writers of a folder take turns, also on different machines. NFS locks only plain files
/// that are open for writing, so the folder has one for as long as the lock is held.
class FolderLock {
 public:
  /// Creates the folder if need be, and waits.
  explicit FolderLock(const Path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  Path file_;
  int descriptor_ = -1;
};

}  // namespace lodflow
