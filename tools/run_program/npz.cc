#include "tools/run_program/npz.h"

#include <zip.h>

#include <map>
#include <memory>

#include "framework/analysis/suggestion.h"
#include "framework/io/file_kinds.h"
#include "framework/io/reading.h"
#include "framework/io/writing.h"
#include "tools/run_program/npy.h"

namespace lodflow {
namespace {

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

std::string LevelName(const std::string& name, size_t level) {
  return Format("{}.lod{}", name, level);
}

std::string TextOf(zip_error_t& error) {
  std::string text = zip_error_strerror(&error);
  zip_error_fini(&error);
  return text;
}

Archive Open(std::string_view bytes) {
  zip_error_t error;
  zip_error_init(&error);
  zip_source_t* source = zip_source_buffer_create(bytes.data(), bytes.size(), 0, &error);
  Archive archive(source ? zip_open_from_source(source, ZIP_RDONLY, &error) : nullptr, zip_discard);
  if (!archive) zip_source_free(source);
  LODFLOW_CHECK(archive, "it is not an .npz archive, or it is cut short ({})", TextOf(error));
  return archive;
}

// Memory grows with the bytes that really come, whatever size the archive claims.
std::string Unpack(zip_t* archive, int64_t index) {
  zip_stat_t claimed;
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(zip_fopen_index(archive, index, 0),
                                                                zip_fclose);
  LODFLOW_CHECK(file && zip_stat_index(archive, index, 0, &claimed) == 0, "{}",
                zip_strerror(archive));
  CheckFileSize(claimed.size);
  std::string contents;
  std::vector<char> piece(size_t{1} << 16);
  while (const int64_t count = zip_fread(file.get(), piece.data(), piece.size())) {
    LODFLOW_CHECK(count > 0, "{}", zip_file_strerror(file.get()));
    CheckFileSize(contents.size() + count);
    contents.append(piece.data(), count);
  }
  return contents;
}

class Reader {
 public:
  Reader(std::string_view bytes, const BlockDesc& block) : archive_(Open(bytes)), block_(block) {
    for (int64_t i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
      const char* member = zip_get_name(archive_.get(), i, 0);
      LODFLOW_CHECK(member != nullptr, "{}", zip_strerror(archive_.get()));
      std::string name = member;
      LODFLOW_CHECK(name.ends_with(".npy"), "its member '{}' is not a .npy file", name);
      name.resize(name.rfind('.'));
      LODFLOW_CHECK(unread_.emplace(name, i).second, "it has '{}' twice", name);
    }
  }

  // A name comes before those of its levels.
  Batch Read() {
    Batch batch;
    while (!unread_.empty()) {
      const std::string name = unread_.begin()->first;
      batch[name] = Within(Format("feed '{}'", name), [&] { return ReadFeed(name); });
    }
    return batch;
  }

 private:
  Tensor Take(const std::string& name, DataType dtype) {
    return ParseNpy(Unpack(archive_.get(), unread_.extract(name).mapped()), dtype);
  }

  LoDTensor ReadFeed(const std::string& name) {
    const VarDesc* var = block_.FindVar(name);
    LODFLOW_CHECK(var != nullptr, "the program has no such variable{}", Suggestion(name, block_));
    Tensor rows = Take(name, var->dtype);
    if (Dims dims = rows.dims();
        dims.rank() + 1 == var->dims.rank() && MayEqual(var->dims.back(), 1)) {
      dims.push_back(1);
      rows.Resize(dims);
    }
    LoD::Lists offsets;
    while (unread_.contains(LevelName(name, offsets.size()))) {
      const std::string level = LevelName(name, offsets.size());
      const LoDTensor list(Within(level, [&] { return Take(level, DataType::kInt64); }));
      LODFLOW_CHECK(list.dims().rank() == 1, "{} has the shape {}, and is no list", level,
                    list.dims());
      offsets.push_back(list.ToVector<int64_t>());
    }
    return {LoD::FromOffsets(offsets), rows};
  }

  Archive archive_;
  const BlockDesc& block_;
  std::map<std::string, int64_t> unread_;
};

LoDTensor Joined(const std::vector<LoDTensor>& parts) {
  LoDBuilder lod(parts[0].NumLevels());
  int64_t rows = 0;
  for (const LoDTensor& part : parts) {
    lod.AddElements(part.lod(), 0, {0, part.NumItems()});
    rows += part.dims()[0];
  }
  Tensor joined(parts[0].dtype(), parts[0].dims().With(0, rows));
  std::byte* to = joined.Allocate(HostAllocator());
  for (const LoDTensor& part : parts) to = std::copy_n(part.raw_data(), part.bytes(), to);
  return {lod.Build(), joined};
}

}  // namespace

Batch ParseNpz(std::string_view archive, const BlockDesc& block) {
  CheckKind(archive, FileKind::kZip);
  return Reader(archive, block).Read();
}

void NpzWriter::Add(std::span<const LoDTensor> tensors) {
  for (size_t i = 0; i < names_.size(); ++i) {
    const LoDTensor& next = tensors[i];
    const LoDTensor& first = results_[i].empty() ? next : results_[i][0];
    LODFLOW_CHECK(next.dtype() == first.dtype() && next.NumLevels() == first.NumLevels() &&
                      next.dims().With(0, 0) == first.dims().With(0, 0),
                  "an .npz joins the rows of all batches, but '{}' is {} in one and {} in another; "
                  "use .jsonl",
                  names_[i], Describe(first), Describe(next));
    results_[i].push_back(next);
  }
}

void NpzWriter::Write(const Path& path) const {
  LODFLOW_CHECK(!results_.empty() && !results_[0].empty(), "there are no results for {}", path);
  std::vector<std::pair<std::string, std::string>> members;
  for (size_t i = 0; i < names_.size(); ++i) {
    const LoDTensor all = Joined(results_[i]);
    members.emplace_back(names_[i], ToNpy(all));
    for (int level = 0; level < all.NumLevels(); ++level) {
      const std::vector<int64_t> offsets(all.lod()[level].begin(), all.lod()[level].end());
      members.emplace_back(LevelName(names_[i], level),
                           ToNpy(LoDTensor::FromValues(offsets, {std::ssize(offsets)})));
    }
  }

  // libzip writes under another name, and renames when it closes.
  int code = 0;
  Archive archive(zip_open(FollowLinks(path).c_str(), ZIP_CREATE | ZIP_TRUNCATE, &code),
                  zip_discard);
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  LODFLOW_CHECK(archive, "cannot write {}: {}", path, TextOf(error));
  for (const auto& [name, npy] : members) {
    LODFLOW_CHECK(name.find('\0') == std::string::npos, "cannot write {}: a name has a zero byte",
                  path);
    zip_source_t* source = zip_source_buffer(archive.get(), npy.data(), npy.size(), 0);
    const int64_t index = zip_file_add(archive.get(), (name + ".npy").c_str(), source, 0);
    if (index < 0) zip_source_free(source);
    LODFLOW_CHECK(
        index >= 0 && zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0) == 0,
        "cannot write '{}' to {}: {}", name, path, zip_strerror(archive.get()));
  }
  LODFLOW_CHECK(zip_close(archive.get()) == 0, "cannot write {}: {}", path,
                zip_strerror(archive.get()));
  std::ignore = archive.release();  // Closing has freed it.
}

}  // namespace lodflow
