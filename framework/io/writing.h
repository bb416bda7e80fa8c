// Files that are whole or absent, also after a loss of power.
#pragma once

#include <functional>
#include <string_view>

#include "framework/io/files.h"

namespace lodflow {

using ByteSink = std::function<void(std::string_view bytes)>;
/// Gives a file's bytes to the sink, piece by piece, so that they need not all be in memory.
using Contents = std::function<void(const ByteSink& write)>;

/// Writes a draft beside the file, and renames it once it is on the disk. The file keeps its mode,
/// and a link keeps leading to it. Folders are created as needed.
void ReplaceFile(const Path& path, const Contents& contents);
/// Throws what ReplaceFile would throw before it writes.
void CheckCanBeReplaced(const Path& path);

/// Writes a new file `draft` that is to take the place of `path`, and has its mode and owner.
void WriteDraft(const Path& draft, const Path& path, const Contents& contents);

/// Creates those folders of the path that are missing.
void CreateFolders(const Path& folder);
/// Puts the folder's list of names on the disk.
void SyncFolder(const Path& folder);

/// Whether writing to one would change the other. They need not exist yet.
bool AreOneFile(const Path& a, const Path& b);

/// The file that `path` leads to by way of links, which need not exist.
Path FollowLinks(Path path);

}  // namespace lodflow
