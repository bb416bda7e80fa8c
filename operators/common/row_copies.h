#pragma once

#include <utility>

#include <cstddef>

#include "framework/lod.h"
#include "platform/device_context.h"
#include "platform/memory/pooled.h"

namespace lodflow {

/// Collects copies of rows, to make them all at once. Operators that only move sequences around
/// are written with it, and so serve every element type and device.
class RowCopies {
 public:
  explicit RowCopies(int64_t row_bytes) : row_bytes_(row_bytes) {}

  /// Copies `rows` of `from` to the rows of `to` from `to_row` on. A null `from` gives zeros.
  void Add(std::byte* to, int64_t to_row, const std::byte* from, Range rows) {
    const CopyRange next = {to + to_row * row_bytes_,
                            from != nullptr ? from + rows.begin * row_bytes_ : nullptr,
                            rows.size() * row_bytes_};
    if (next.bytes == 0) return;
    CopyRange* last = ranges_.empty() ? nullptr : &ranges_.back();
    if (last != nullptr && last->from != nullptr && last->from + last->bytes == next.from &&
        last->to + last->bytes == next.to) {
      last->bytes += next.bytes;
    } else {
      ranges_.push_back(next);
    }
  }

  /// As Add, to the rows that follow those of the last Append. The first goes to row 0.
  void Append(std::byte* to, const std::byte* from, Range rows) {
    Add(to, std::exchange(appended_, appended_ + rows.size()), from, rows);
  }

  void Run(DeviceContext& device) const { device.CopyRanges(ranges_); }

 private:
  int64_t row_bytes_;
  int64_t appended_ = 0;
  PooledVector<CopyRange> ranges_;
};

}  // namespace lodflow
