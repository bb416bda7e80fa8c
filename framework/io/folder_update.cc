#include "framework/io/folder_update.h"

#include <dirent.h>

#include <algorithm>
#include <vector>

#include "framework/io/model_files.h"
#include "platform/error.h"

namespace lodflow {
namespace {

constexpr std::string_view kReserved = ".lodflow-";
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

// A folder from elsewhere may hold links, and none of them is followed.
std::vector<Path> NamesUnder(const Path& folder, std::filesystem::file_type type) {
  std::vector<Path> names;
  if (!is_directory(symlink_status(folder))) return names;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    if (entry.symlink_status().type() == type) {
      names.push_back(entry.path().lexically_relative(folder));
    }
  }
  return names;
}

// The target may be on another device, where no rename reaches.
void CopyThroughLink(const Path& file, const Path& link) {
  constexpr uint64_t kPiece = uint64_t{1} << 20;
  ByteSource source(OpenIfPresent(file), file);
  ReplaceFile(link, [&](const ByteSink& write) {
    while (source.left() > 0) write(source.Take(std::min(source.left(), kPiece)));
  });
}

bool IsFile(const Path& path) {
  std::error_code missing;
  return is_regular_file(path, missing);
}

struct CloseFolder {
  void operator()(DIR* folder) const { closedir(folder); }
};

}  // namespace

FolderUpdate::FolderUpdate(Path folder)
    : folder_(std::move(folder)),
      draft_(folder_ / kDraft),
      pending_(folder_ / kPending),
      lock_(folder_) {
  Writing(folder_, [&] {
    MoveIntoPlace();
    remove_all(draft_);
  });
}

FolderUpdate::~FolderUpdate() {
  try {
    remove_all(draft_);
  } catch (const std::exception&) {
    // The next update removes it.
  }
}

// Nothing may stand in the way of a move that comes after the commit.
void FolderUpdate::CheckPlace(const Path& name) const {
  const Path file = folder_ / name;
  LODFLOW_CHECK(!name.native().starts_with(kReserved), "cannot write {}: the name is reserved",
                file);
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

void FolderUpdate::Write(const Path& name, const Contents& contents, const Path& like) {
  CheckPlace(name);
  const Path draft = draft_ / kNew / name;
  Writing(folder_ / name, [&] { create_directories(draft.parent_path()); });
  WriteDraft(draft, folder_ / (IsFile(folder_ / name) || !IsFile(folder_ / like) ? name : like),
             contents);
}

void FolderUpdate::Remove(const Path& name) {
  if (!IsFile(folder_ / name)) return;
  CheckPlace(name);
  const Path mark = draft_ / kGone / name;
  Writing(folder_, [&] { create_directories(mark.parent_path()); });
  WriteDraft(mark, folder_ / name, [](const ByteSink& /*write*/) {});
}

void FolderUpdate::Commit() {
  Writing(folder_, [&] {
    std::vector<Path> inner = NamesUnder(draft_, std::filesystem::file_type::directory);
    inner.emplace_back(".");
    for (const Path& name : inner) {
      // Whoever may read the folder must find the pending files, whatever this process's umask.
      std::error_code has_no_modes;
      permissions(draft_ / name, status(folder_).permissions() | std::filesystem::perms::owner_all,
                  has_no_modes);
      SyncFolder(draft_ / name);
    }
    rename(draft_, pending_);
    SyncFolder(folder_);
    MoveIntoPlace();
  });
}

void FolderUpdate::MoveIntoPlace() const {
  if (is_directory(symlink_status(pending_))) {
    std::set<Path> changed;
    const auto begin_change = [&](const Path& name) {
      CheckPlace(name);
      changed.insert((folder_ / name).parent_path());
    };
    // Other readers know nothing of pending files. While the program is away, they load no mix.
    std::vector<Path> fresh = NamesUnder(pending_ / kNew, std::filesystem::file_type::regular);
    std::ranges::sort(fresh, {}, IsSavedProgram);
    for (const Path& program : fresh) {
      if (!IsSavedProgram(program)) continue;
      begin_change(program);
      if (!kept_links_.contains(program)) remove(folder_ / program);
    }
    for (const Path& name : NamesUnder(pending_ / kGone, std::filesystem::file_type::regular)) {
      begin_change(name);
      remove(folder_ / name);
      std::error_code not_empty;
      for (Path above = name.parent_path(); !above.empty(); above = above.parent_path()) {
        remove(folder_ / above, not_empty);
      }
    }
    for (const Path& name : fresh) {
      begin_change(name);
      CreateFolders((folder_ / name).parent_path());
      if (kept_links_.contains(name)) {
        CopyThroughLink(pending_ / kNew / name, folder_ / name);
      } else {
        rename(pending_ / kNew / name, folder_ / name);
      }
    }
    for (const Path& folder : changed) SyncFolder(folder);
  }
  remove_all(pending_);
}

// These look in the order in which a file moves, so that they cannot miss one on its way.

File OpenCurrent(const Path& folder, const Path& name) {
  const Path pending = folder / kPending;
  if (IsFile(pending / kNew / name)) {
    if (File file = OpenIfPresent(pending / kNew / name)) return file;
  }
  return IsFile(pending / kGone / name) ? nullptr : OpenIfPresent(folder / name);
}

bool HasCurrent(const Path& folder, const Path& name) {
  const Path pending = folder / kPending;
  return IsFile(pending / kNew / name) ||
         (!IsFile(pending / kGone / name) && IsFile(folder / name));
}

std::set<Path> ListCurrent(const Path& folder, const char* extension) {
  std::set<Path> names;
  for (const Path& place : {folder / kPending / kNew, folder}) {
    // A directory_iterator ends the process if memory runs out.
    const std::unique_ptr<DIR, CloseFolder> entries(opendir(place.c_str()));
    if (entries == nullptr) continue;
    while (const dirent* entry = readdir(entries.get())) {
      const Path name = entry->d_name;
      if (HasExtension(name, extension) && HasCurrent(folder, name)) names.insert(name);
    }
  }
  return names;
}

}  // namespace lodflow
