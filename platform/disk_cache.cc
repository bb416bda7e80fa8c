// A file is three parts: a heading with the version and the whole key, the checksum of the value,
// and the value.
#include "platform/disk_cache.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "platform/error.h"

namespace lodflow {
namespace {

constexpr size_t kDigestSize = 16;
// No entry is near this size, so a larger file is not read.
constexpr uintmax_t kMostBytes = 1 << 28;

// FNV-1a, in hexadecimal.
std::string Digest(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return Format("{:08x}{:08x}", hash >> 32, hash & 0xffffffff);
}

std::string Heading(std::string_view key) {
  return Format("lodflow cache 1\n{}\n{}", key.size(), key);
}

std::filesystem::path FromEnvironment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

}  // namespace

std::filesystem::path CacheFolder() {
  if (auto own = FromEnvironment("LODFLOW_CACHE"); !own.empty()) return own;
  if (auto all = FromEnvironment("XDG_CACHE_HOME"); all.is_absolute()) return all / "lodflow";
  const std::filesystem::path home = FromEnvironment("HOME");
  return home.empty() ? home : home / ".cache" / "lodflow";
}

std::filesystem::path DiskCache::FileOf(std::string_view key) const {
  return folder_ / Digest(key);
}

std::optional<std::string> DiskCache::Find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const std::filesystem::path file = FileOf(key);
  const std::string heading = Heading(key);
  std::error_code error;
  const uintmax_t size = file_size(file, error);
  if (error || size < heading.size() + kDigestSize || size > kMostBytes) return std::nullopt;
  std::string contents(size, '\0');
  if (!std::ifstream(file, std::ios::binary).read(contents.data(), std::ssize(contents))) {
    return std::nullopt;
  }
  std::string value = contents.substr(heading.size() + kDigestSize);
  if (!contents.starts_with(heading + Digest(value))) return std::nullopt;
  return value;
}

void DiskCache::Store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  std::error_code error;
  create_directories(folder_, error);
  const std::filesystem::path file = FileOf(key);
  std::string draft = file.string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  close(descriptor);
  std::ofstream out(draft, std::ios::binary);
  out << Heading(key) << Digest(value) << value;
  out.close();
  if (out) std::filesystem::rename(draft, file, error);
  if (!out || error) std::filesystem::remove(draft, error);
}

}  // namespace lodflow
