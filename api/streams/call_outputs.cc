#include "api/streams/call_outputs.h"

#include <algorithm>

namespace lodflow {

LoDTensor CallOutputs::Collect(int k, const std::string& name, DataType dtype, Dims dims,
                               DeviceContext& device) const {
  for (int axis = 0; axis < dims.rank(); ++axis) dims[axis] = std::max<int64_t>(dims[axis], 0);
  LoDBuilder lengths(1);
  for (int64_t i = 0; i + 1 < std::ssize(first_calls_); ++i) {
    int64_t rows = 0;
    for (int64_t c = first_calls_[i]; c < first_calls_[i + 1]; ++c) {
      const Dims& own = items_[c * fetches_ + k].dims;
      LODFLOW_CHECK(
          own.With(0, dims[0]) == dims,
          "output '{}' is {} for one chunk and {} for another, so they make no sequences; "
          "give such chunks calls of their own",
          name, dims, own);
      rows += own[0];
    }
    lengths.AddLength(0, rows);
  }
  const LoD lod = lengths.Build();
  LoDTensor all(lod, Tensor(dtype, dims.With(0, lod.NumRows())));
  std::byte* to = all.Allocate(device.allocator());
  PooledVector<CopyRange> copies;
  const int64_t row_bytes = all.row_bytes();
  for (int64_t c = 0; c < first_calls_.back(); ++c) {
    const StreamItem& item = items_[c * fetches_ + k];
    const int64_t bytes = item.dims[0] * row_bytes;
    if (!copies.empty() && copies.back().from + copies.back().bytes == item.data) {
      copies.back().bytes += bytes;
    } else if (bytes > 0) {
      copies.push_back({to, item.data, bytes});
    }
    to += bytes;
  }
  device.CopyRanges(copies);
  return all;
}

}  // namespace lodflow
