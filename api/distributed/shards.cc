#include "api/distributed/shards.h"

#include <algorithm>
#include <optional>

namespace lodflow {
namespace {

// The items whose middle lies in this rank's part of the tokens. Without LoD, a row is a token.
Range ItemsOf(const Batch& batch, const Names& sharded, int64_t items, int rank, int ranks) {
  const auto tokens_before = [&](int64_t item) {
    int64_t tokens = 0;
    for (const std::string& name : sharded) tokens += batch.at(name).lod().Rows(0, {0, item}).end;
    return tokens;
  };
  const int64_t total = tokens_before(items);
  const auto cut = [&](int part) {
    int64_t item = part == ranks ? items : 0;
    while (item < items &&
           (tokens_before(item) + tokens_before(item + 1)) * ranks < 2 * total * part)
      ++item;
    return item;
  };
  return {cut(rank), cut(rank + 1)};
}

// The rows of a tensor without LoD that go with some of the sequences of `ragged`.
Range RowsOf(const std::string& name, const Batch& batch, const Names& ragged, Range items) {
  const int64_t rows = batch.at(name).dims()[0];
  const int64_t sequences = batch.at(ragged[0]).NumItems();
  if (rows == sequences) return items;
  std::optional<Range> found;
  for (const std::string& other : ragged) {
    const LoD& lod = batch.at(other).lod();
    Range below = items;
    for (int level = 0; level < lod.NumLevels(); ++level) {
      below = {lod[level][below.begin], lod[level][below.end]};
      if (lod[level].back() != rows) continue;
      LODFLOW_CHECK(found.value_or(below) == below,
                    "the rows of '{}' fit several inputs; feed it with a LoD", name);
      found = below;
    }
  }
  LODFLOW_CHECK(found,
                "'{}' has {} rows, which match neither the {} sequences of '{}' nor their "
                "elements; to give each rank all of it, declare its number of rows",
                name, rows, sequences, ragged[0]);
  return *found;
}

}  // namespace

Batch ShardOf(const Batch& batch, const Names& sharded, int rank, int ranks) {
  Names ragged;
  for (const std::string& name : sharded) {
    LODFLOW_CHECK(batch.at(name).dims().rank() > 0, "'{}' has no rows", name);
    if (batch.at(name).NumLevels() > 0) ragged.push_back(name);
  }
  const Names& counted = ragged.empty() ? sharded : ragged;
  const int64_t count = batch.at(counted[0]).NumItems();
  for (const std::string& name : counted) {
    LODFLOW_CHECK(batch.at(name).NumItems() == count, "'{}' has {} {}, but '{}' has {}", name,
                  batch.at(name).NumItems(), ragged.empty() ? "rows" : "sequences", counted[0],
                  count);
  }
  const Range items = ItemsOf(batch, counted, count, rank, ranks);
  Batch shard = batch;
  for (const std::string& name : sharded) {
    LoDTensor& tensor = shard[name];
    if (tensor.NumLevels() > 0) {
      tensor = tensor.SliceInLevel(0, items.begin, items.end);
    } else {
      const Range rows = RowsOf(name, batch, counted, items);
      tensor = LoDTensor(tensor.Slice(rows.begin, rows.end));
    }
  }
  return shard;
}

uint64_t DigestWith(uint64_t digest, const void* data, size_t bytes) {
  return digest * 31 + std::hash<std::string_view>()({static_cast<const char*>(data), bytes});
}

uint64_t DigestOf(const Batch& batch) {
  constexpr int64_t kSampledBytes = 1 << 14;
  uint64_t digest = 0;
  for (const auto& [name, tensor] : batch) {
    digest = DigestWith(digest, name.data(), name.size());
    for (const int64_t size : tensor.dims()) digest = DigestWith(digest, &size, sizeof size);
    for (int level = 0; level < tensor.NumLevels(); ++level)
      digest = DigestWith(digest, tensor.lod()[level].data(), tensor.lod()[level].size_bytes());
    if (tensor.has_memory() && tensor.place().is_host())
      digest = DigestWith(digest, tensor.raw_data(), std::min(tensor.bytes(), kSampledBytes));
  }
  return digest;
}

}  // namespace lodflow
