// A file is three parts: a heading with the version and the whole key, the checksum of the value,
// and the value.
#include "platform/codegen/disk_cache.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <map>

#include "platform/error.h"
#include "platform/support/digest.h"

namespace lodflow {
namespace {

constexpr size_t kDigestSize = 16;
constexpr std::string_view kSignature = "lodflow cache ";

std::string Heading(std::string_view key) {
  return Format("{}1\n{}\n{}", kSignature, key.size(), key);
}

// An entry of any version, or a draft that a killed process left. The folder may hold other files.
bool IsOurs(const std::filesystem::path& file) {
  std::string start(kSignature.size(), '\0');
  return file.stem().native().size() == kDigestSize &&
         std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start)) &&
         start == kSignature;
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
  if (error || size < heading.size() + kDigestSize || size > most_bytes_) return std::nullopt;
  std::string contents(size, '\0');
  if (!std::ifstream(file, std::ios::binary).read(contents.data(), std::ssize(contents))) {
    return std::nullopt;
  }
  std::string value = contents.substr(heading.size() + kDigestSize);
  if (!contents.starts_with(heading + Digest(value))) return std::nullopt;
  last_write_time(file, std::filesystem::file_time_type::clock::now(), error);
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
  Evict();
}

// Another process may be removing the same files.
void DiskCache::Evict() const {
  std::multimap<std::filesystem::file_time_type, std::filesystem::path, std::greater<>>
      newest_first;
  std::error_code error;
  for (std::filesystem::directory_iterator file(folder_, error); file != end(file);
       file.increment(error)) {
    if (file->is_regular_file(error) && IsOurs(*file))
      newest_first.emplace(file->last_write_time(error), *file);
  }
  uintmax_t bytes = 0;
  for (const auto& [time, file] : newest_first) {
    const uintmax_t size = file_size(file, error);
    if (!error && (bytes += size) > most_bytes_) remove(file, error);
  }
}

}  // namespace lodflow
