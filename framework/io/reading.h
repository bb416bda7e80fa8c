// Checks for any reader of a user's bytes.
#pragma once

#include <string_view>

#include "platform/error.h"
#include "platform/support/limits.h"

namespace lodflow {

/// For a file, a line or a member of an archive, before it is held in memory.
inline void CheckFileSize(uint64_t bytes) {
  LODFLOW_CHECK(bytes <= static_cast<uint64_t>(MaxFileBytes().value), "it has more bytes than {}",
                MaxFileBytes());
}

inline void CheckIsNoLfsPointer(std::string_view contents) {
  LODFLOW_CHECK(!contents.starts_with("version https://git-lfs.github.com/spec/"),
                "it is a Git LFS pointer, not the file itself; run `git lfs pull`");
}

}  // namespace lodflow
