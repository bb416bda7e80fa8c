#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "framework/lod.h"
#include "platform/memory/pooled.h"

namespace lodflow {

/// The sequences of one LoD level, longest first, with ties in their input order. In that order,
/// the sequences still running at any step of a loop are the first few.
///
///   LoD [[0, 2, 2, 5]]   gives (index, length)   (2, 3), (0, 2), (1, 0)
class RankTable {
 public:
  struct Item {
    int64_t index;
    int64_t length;
    bool operator==(const Item&) const = default;
  };

  RankTable() = default;
  RankTable(LoD lod, int level);

  const LoD& lod() const { return lod_; }
  int level() const { return level_; }
  std::span<const Item> items() const { return items_ ? *items_ : std::span<const Item>(); }

  int64_t MaxLength() const { return items().empty() ? 0 : items()[0].length; }
  /// How many sequences have an element at `step`.
  int64_t Running(int64_t step) const;
  /// For each sequence in input order, its position in the table.
  PooledVector<int64_t> Positions() const;

 private:
  LoD lod_;
  int level_ = 0;
  std::shared_ptr<PooledVector<Item>> items_;
};

}  // namespace lodflow
