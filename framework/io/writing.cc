#include "framework/io/writing.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>
#include <tuple>

#include "framework/io/byte_source.h"
#include "platform/error.h"

namespace lodflow {
namespace {

void CheckWrite(bool done, const Path& path) {
  LODFLOW_CHECK(done, "cannot write {}: {}", path, std::strerror(errno));
}

// A file beside `path` that is removed unless it has been renamed. Its name is random, since
// processes in different containers may have the same id.
class Draft {
 public:
  explicit Draft(const Path& path) {
    std::error_code missing;
    LODFLOW_CHECK(path.has_filename() && (!exists(path, missing) || is_regular_file(path, missing)),
                  "cannot write {}: it is not a plain file", path);
    CreateFolders(FolderOf(path));
    std::random_device random;
    file_ = FolderOf(path) / Format(".draft-{:08x}{:08x}", random(), random());
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { unlink(file_.c_str()); }

  const Path& file() const { return file_; }

 private:
  Path file_;
};

// Only root may give a file away, and some file systems have no modes. Neither stops a save.
void TakeOwnerAndMode(int descriptor, const struct stat& old) {
  if (fchown(descriptor, old.st_uid, old.st_gid) != 0) {
    std::ignore = fchown(descriptor, static_cast<uid_t>(-1), old.st_gid);
  }
  fchmod(descriptor, old.st_mode & ACCESSPERMS);
}

}  // namespace

void ReplaceFile(const Path& path, const Contents& contents) {
  const Path file = FollowLinks(path);
  const Draft draft(file);
  WriteDraft(draft.file(), file, contents);
  CheckWrite(std::rename(draft.file().c_str(), file.c_str()) == 0, file);
  SyncFolder(FolderOf(file));
}

void CheckCanBeReplaced(const Path& path) {
  const Path file = FollowLinks(path);
  WriteDraft(Draft(file).file(), file, [](const ByteSink& /*write*/) {});
}

void WriteDraft(const Path& draft, const Path& path, const Contents& contents) {
  struct stat old = {};
  const bool replaces = stat(path.c_str(), &old) == 0;
  const int descriptor = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                              replaces ? S_IRUSR | S_IWUSR : DEFFILEMODE);
  CheckWrite(descriptor >= 0, path);
  const File file(fdopen(descriptor, "wb"));
  if (file == nullptr) close(descriptor);
  CheckWrite(file != nullptr, path);
  // Without a buffer, a child that is forked meanwhile has nothing to flush when it exits.
  std::setvbuf(file.get(), nullptr, _IONBF, 0);
  if (replaces) TakeOwnerAndMode(descriptor, old);
  contents([&](std::string_view bytes) {
    CheckWrite(bytes.empty() || std::fwrite(bytes.data(), bytes.size(), 1, file.get()) == 1, path);
  });
  CheckWrite(fsync(descriptor) == 0, path);
}

void CreateFolders(const Path& folder) {
  std::error_code error;
  if (is_directory(folder, error)) return;
  LODFLOW_CHECK(!exists(folder, error), "cannot write to {}: it is a file, not a folder", folder);
  const Path above = FolderOf(folder);
  if (above != folder) CreateFolders(above);
  create_directory(FollowLinks(folder), error);
  LODFLOW_CHECK(!error, "cannot write to {}: {}", folder, error.message());
  SyncFolder(above);
}

// A folder that cannot be listed cannot be synced, and some file systems sync none.
void SyncFolder(const Path& folder) {
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  const int cause = fsync(descriptor) == 0 ? 0 : errno;
  close(descriptor);
  LODFLOW_CHECK(cause == 0 || cause == EINVAL || cause == ENOTSUP, "cannot write to {}: {}", folder,
                std::strerror(cause));
}

bool AreOneFile(const Path& a, const Path& b) {
  std::error_code unknown;
  if (a.empty() || b.empty()) return false;
  if (exists(a, unknown)) return equivalent(a, b, unknown);
  const auto resolved = [&](const Path& path) { return weakly_canonical(absolute(path), unknown); };
  return !resolved(a).empty() && resolved(a) == resolved(b);
}

Path FollowLinks(Path path) {
  constexpr int kMaxLinks = 40;  // Linux's own limit.
  std::error_code missing;
  for (int links = 0; is_symlink(path, missing); ++links) {
    LODFLOW_CHECK(links < kMaxLinks, "cannot write {}: {}", path, std::strerror(ELOOP));
    path = path.parent_path() / read_symlink(path);
  }
  return path;
}

}  // namespace lodflow
