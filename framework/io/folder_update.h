// Several files of a folder, replaced as one. They are written to a hidden folder inside it, and
// renaming that is the one step at which they take effect. They are then moved to their places. If
// the process dies before that is done, readers find the rest with CurrentFile, and the next update
// moves them.
#pragma once

#include <string_view>

#include "framework/io/files.h"

namespace lodflow {

class FolderUpdate {
 public:
  /// Creates the folder if need be, and waits for any other update of it.
  explicit FolderUpdate(Path folder);
  FolderUpdate(const FolderUpdate&) = delete;
  FolderUpdate& operator=(const FolderUpdate&) = delete;
  /// Drops what was not committed.
  ~FolderUpdate();

  /// Names are relative to the folder.
  void Write(const Path& name, std::string_view contents);
  void Remove(const Path& name);
  void Commit();

 private:
  void CheckPlace(const Path& name) const;
  void MoveIntoPlace() const;

  Path folder_;
  Path draft_;
  Path pending_;
  int lock_ = -1;
};

/// Where the file `name` of `folder` is to be read. Empty if an update has removed it.
Path CurrentFile(const Path& folder, const Path& name);

}  // namespace lodflow
