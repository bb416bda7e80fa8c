#include "framework/io/byte_source.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "framework/io/bytes.h"
#include "framework/io/reading.h"

namespace lodflow {

File OpenIfPresent(const Path& path) {
  File file(std::fopen(path.c_str(), "rbe"));
  LODFLOW_CHECK(file != nullptr || errno == ENOENT || errno == ENOTDIR, "cannot read {}: {}", path,
                std::strerror(errno));
  return file;
}

ByteSource::ByteSource(File file, const Path& path) : file_(std::move(file)) {
  Within(Format("cannot read {}", path), [&] {
    LODFLOW_CHECK(file_ != nullptr, "{}", std::strerror(ENOENT));
    struct stat status = {};
    LODFLOW_CHECK(fstat(fileno(file_.get()), &status) == 0, "{}", std::strerror(errno));
    LODFLOW_CHECK(!S_ISDIR(status.st_mode), "it is a folder");
    const uint64_t known = S_ISREG(status.st_mode) ? status.st_size : 0;
    CheckFileSize(known);
    constexpr size_t kPiece = size_t{1} << 16;
    while (std::feof(file_.get()) == 0 && unbuffered_ == 0) {
      const size_t size = buffer_.size();
      buffer_.resize(size + kPiece);
      buffer_.resize(size + std::fread(&buffer_[size], 1, kPiece, file_.get()));
      LODFLOW_CHECK(std::ferror(file_.get()) == 0, "{}", std::strerror(errno));
      CheckFileSize(buffer_.size());
      if (known > buffer_.size() && std::feof(file_.get()) == 0)
        unbuffered_ = known - buffer_.size();
    }
    buffered_ = buffer_;
    CheckIsNoLfsPointer(buffered_);
  });
}

void ByteSource::Expect(uint64_t bytes) const { CheckEnoughAreLeft(bytes, left()); }

void ByteSource::TakeInto(void* to, uint64_t bytes) {
  Expect(bytes);
  const size_t copied = buffered_.copy(static_cast<char*>(to), bytes);
  buffered_.remove_prefix(copied);
  const uint64_t rest = bytes - copied;
  if (rest == 0) return;
  LODFLOW_CHECK(std::fread(static_cast<char*>(to) + copied, 1, rest, file_.get()) == rest, "{}",
                std::ferror(file_.get()) != 0 ? std::strerror(errno)
                                              : "the file was cut short while it was read");
  unbuffered_ -= rest;
}

std::string ByteSource::Take(uint64_t bytes) {
  Expect(bytes);
  std::string taken(bytes, '\0');
  TakeInto(taken.data(), bytes);
  return taken;
}

}  // namespace lodflow
