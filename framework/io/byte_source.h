// Bytes that are read once, from the front, straight to where they belong.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

#include "framework/io/files.h"

namespace lodflow {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

/// For reading. Null if there is no such file; any other failure throws.
File OpenIfPresent(const Path& path);

class ByteSource {
 public:
  /// `bytes` must outlive the source.
  explicit ByteSource(std::string_view bytes) : buffered_(bytes) {}
  /// Throws if `file` is null. A pipe has no size, so it is read into memory at once.
  ByteSource(File file, const Path& path);
  ByteSource(const ByteSource&) = delete;
  ByteSource& operator=(const ByteSource&) = delete;

  /// Until something is taken, enough of the start to tell a format by.
  std::string_view head() const { return buffered_; }
  uint64_t left() const { return buffered_.size() + unbuffered_; }
  /// Throws if fewer are left.
  void Expect(uint64_t bytes) const;

  void TakeInto(void* to, uint64_t bytes);
  std::string Take(uint64_t bytes);
  template <class T>
  T Take() {
    T value;
    TakeInto(&value, sizeof value);
    return value;
  }
  std::string TakeRest() { return Take(left()); }

 private:
  File file_;
  std::string buffer_;
  std::string_view buffered_;
  uint64_t unbuffered_ = 0;
};

}  // namespace lodflow
