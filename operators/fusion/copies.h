// What `@copy` does: any rearrangement of some tensors of fixed shapes, as a list of strided
// copies.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace lodflow {

/// Copies `rows` rows of `columns` elements. Positions and distances count elements.
struct StridedBlock {
  struct Side {
    int64_t first;
    int64_t step;   ///< To the next column.
    int64_t pitch;  ///< To the next row.
  };

  int64_t source;  ///< The number of an input, or -1 for zeros.
  int64_t rows;
  int64_t columns;
  Side from;
  Side to;
};

/// For the attribute `blocks`.
std::vector<int64_t> Encode(std::span<const StridedBlock> blocks);
std::vector<StridedBlock> DecodeBlocks(const std::vector<int64_t>& words);

}  // namespace lodflow
