#include "framework/io/files.h"

#include <strings.h>

#include "framework/io/byte_source.h"
#include "framework/io/writing.h"

namespace lodflow {

bool HasExtension(const Path& path, const char* extension) {
  return strcasecmp(path.extension().c_str(), extension) == 0;
}

Path FolderOf(const Path& file) { return file.has_parent_path() ? file.parent_path() : Path("."); }

std::string ReadFile(const Path& path) { return ByteSource(OpenIfPresent(path), path).TakeRest(); }

void WriteFile(const Path& path, std::string_view contents) {
  ReplaceFile(path, [&](const ByteSink& write) { write(contents); });
}

std::string_view WithoutByteOrderMark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.starts_with(kMark) ? text.substr(kMark.size()) : text;
}

}  // namespace lodflow
