// Several files of a folder, replaced as one. They are written to a hidden folder inside it, and
// renaming that is the one step at which they take effect. They are then moved to their places.
// Until that is done, readers find the rest with OpenCurrent. If the process dies, the next update
// moves them.
#pragma once

#include <set>

#include "framework/io/byte_source.h"
#include "framework/io/folder_lock.h"
#include "framework/io/writing.h"

namespace lodflow {

/// Names are relative to the folder.
class FolderUpdate {
 public:
  /// Creates the folder if need be, and waits for any other update of it.
  explicit FolderUpdate(Path folder);
  FolderUpdate(const FolderUpdate&) = delete;
  FolderUpdate& operator=(const FolderUpdate&) = delete;
  /// Drops what was not committed.
  ~FolderUpdate();

  /// Throws if something stands in the way of a file of this name.
  void CheckPlace(const Path& name) const;
  /// The file keeps its mode. A new one gets that of the file `like`, if there is one.
  void Write(const Path& name, const Contents& contents, const Path& like);
  /// `name` is a link, and it is the link's target that Write replaces.
  void KeepLink(const Path& name) { kept_links_.insert(name); }
  /// The folders that this empties go too.
  void Remove(const Path& name);
  void Commit();

 private:
  void MoveIntoPlace() const;

  Path folder_;
  Path draft_;
  Path pending_;
  FolderLock lock_;
  std::set<Path> kept_links_;
};

/// The file `name` of `folder` as the last update left it, or null if there is none.
File OpenCurrent(const Path& folder, const Path& name);
/// Whether OpenCurrent would find a plain file.
bool HasCurrent(const Path& folder, const Path& name);
/// The names of the plain files with this extension that OpenCurrent would find.
std::set<Path> ListCurrent(const Path& folder, const char* extension);

}  // namespace lodflow
