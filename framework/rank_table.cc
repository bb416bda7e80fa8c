#include "framework/rank_table.h"

#include <algorithm>

namespace lodflow {

RankTable::RankTable(LoD lod, int level)
    : lod_(std::move(lod)), level_(level), items_(MakePooled<PooledVector<Item>>()) {
  const std::span<const int64_t> offsets = lod_[level];
  items_->resize(offsets.size() - 1);
  for (int64_t i = 0; i < std::ssize(*items_); ++i) (*items_)[i] = {i, offsets[i + 1] - offsets[i]};
  // stable_sort would allocate.
  std::ranges::sort(*items_, [](const Item& a, const Item& b) {
    return a.length != b.length ? a.length > b.length : a.index < b.index;
  });
}

int64_t RankTable::Running(int64_t step) const {
  const std::span<const Item> all = items();
  const auto running = [step](const Item& item) { return item.length > step; };
  return std::partition_point(all.begin(), all.end(), running) - all.begin();
}

PooledVector<int64_t> RankTable::Positions() const {
  PooledVector<int64_t> positions(items().size());
  for (int64_t i = 0; i < std::ssize(positions); ++i) positions[items()[i].index] = i;
  return positions;
}

}  // namespace lodflow
