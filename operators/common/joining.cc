#include "operators/common/joining.h"

#include "platform/grouped_launch.h"
#include "platform/memory/pooled.h"

namespace lodflow {
namespace {

// Parts of a single row are contiguous, and go together.
void Run(DeviceContext& device, const PooledVector<StridedCopy>& copies) {
  PooledVector<CopyRange> ranges;
  GroupedLaunch(device, [&] {
    for (const StridedCopy& copy : copies) {
      if (copy.rows == 1) {
        ranges.push_back({copy.to, copy.from, copy.bytes});
      } else {
        device.CopyStrided(copy);
      }
    }
  });
  device.CopyRanges(ranges);
}

}  // namespace

Dims JoinedDims(const Dims& joined, const Dims& part, int axis) {
  LODFLOW_CHECK(MayEqual(joined.With(axis, kUnknown), part),
                "cannot join the shapes {} and {} on axis {}", joined, part, axis);
  Dims dims = joined;
  for (int i = 0; i < dims.rank(); ++i) dims[i] = std::max(dims[i], part[i]);
  return dims.With(axis, AddSizes(joined[axis], part[axis]));
}

void JoinParts(DeviceContext& device, std::span<const Tensor* const> parts, int64_t rows,
               Tensor& whole) {
  std::byte* to = whole.Allocate(device.allocator());
  if (rows == 0) return;
  PooledVector<StridedCopy> copies;
  for (const Tensor* part : parts) {
    const int64_t bytes = part->bytes() / rows;
    copies.push_back({to, whole.bytes() / rows, part->raw_data(), bytes, bytes, rows});
    to += bytes;
  }
  Run(device, copies);
}

void SplitParts(DeviceContext& device, const Tensor& whole, int64_t rows,
                std::span<const Tensor* const> shapes, std::span<Tensor* const> parts) {
  const std::byte* from = whole.raw_data();
  PooledVector<StridedCopy> copies;
  for (size_t i = 0; i < parts.size(); ++i) {
    std::byte* to = parts[i] != nullptr ? parts[i]->Allocate(device.allocator()) : nullptr;
    if (rows == 0) continue;
    const int64_t bytes = shapes[i]->bytes() / rows;
    if (to != nullptr) copies.push_back({to, bytes, from, whole.bytes() / rows, bytes, rows});
    from += bytes;
  }
  Run(device, copies);
}

}  // namespace lodflow
