#include "onnx/external_data.h"

#include <charconv>
#include <fstream>

namespace lodflow::onnx {
namespace {

int64_t CountIn(const std::map<std::string, std::string>& keys, const std::string& key,
                int64_t fallback) {
  const auto found = keys.find(key);
  if (found == keys.end()) return fallback;
  const std::string& text = found->second;
  int64_t count = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  LODFLOW_CHECK(count >= 0 && end == text.data() + text.size(),
                "the {} of its external data is '{}'", key, text);
  return count;
}

bool IsInside(const Path& file, const Path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

}  // namespace

// A model that is itself a link, as in Hugging Face's cache, has two folders: that of the link, and
// that of its target.
Path ExternalData::Resolve(const std::string& location) const {
  LODFLOW_CHECK(model_, "it is in the file '{}', so load the model by its path", location);
  const Path relative(location);
  LODFLOW_CHECK(relative.is_relative() && std::ranges::count(relative, Path("..")) == 0 &&
                    location.find('\0') == std::string::npos,
                "its external data '{}' would lead outside the model's folder", location);
  std::error_code error;
  const Path file = canonical(FolderOf(*model_) / relative, error);
  LODFLOW_CHECK(!error, "cannot open its external data '{}' beside the model: {}", location,
                error.message());
  LODFLOW_CHECK(
      IsInside(file, canonical(FolderOf(*model_))) || IsInside(file, FolderOf(canonical(*model_))),
      "its external data '{}' is a link that leads outside the model's folder", location);
  LODFLOW_CHECK(is_regular_file(file), "its external data '{}' is no plain file", location);
  return file;
}

std::set<Path> ExternalData::files() const {
  std::set<Path> files;
  for (const auto& [file, bytes] : taken_) files.insert(file);
  return files;
}

void ExternalData::Read(const std::map<std::string, std::string>& keys, Tensor& tensor) {
  LODFLOW_CHECK(keys.contains("location"), "its external data has no location");
  const std::string& location = keys.at("location");
  const Path file = Resolve(location);
  const auto size = static_cast<int64_t>(file_size(file));
  const int64_t offset = CountIn(keys, "offset", 0);
  const int64_t length = CountIn(keys, "length", tensor.bytes());
  LODFLOW_CHECK(length == tensor.bytes(), "its shape {} needs {} bytes, but its length is {}",
                tensor.dims(), tensor.bytes(), length);
  LODFLOW_CHECK(offset <= size - length, "it has {} bytes from {} on, but '{}' has only {}", length,
                offset, location, size);
  // Tied weights share their bytes. Without a bound, a small file could fill the memory.
  constexpr int kMaxSharing = 16;
  LODFLOW_CHECK((taken_[file] += length) <= kMaxSharing * size,
                "the tensors take the bytes of '{}' more than {} times", location, kMaxSharing);
  std::ifstream stream(file, std::ios::binary);
  stream.seekg(offset).read(reinterpret_cast<char*>(tensor.Allocate(HostAllocator())), length);
  LODFLOW_CHECK(stream, "cannot read its external data '{}'", location);
}

}  // namespace lodflow::onnx
