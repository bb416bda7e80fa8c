#include "framework/selected_rows.h"

#include <array>

namespace lodflow {
namespace {

RowScatter ScatterOf(const Tensor& ids, const Tensor& values, const Dims& dims, int64_t skip) {
  return {values.dtype(),
          ids.data<int64_t>(),
          values.raw_data(),
          ids.numel(),
          dims.Product(1, dims.rank()),
          dims[0],
          skip};
}

Tensor Stacked(DeviceContext& device, const Tensor& a, const Tensor& b) {
  Tensor both(a.dtype(), a.dims().With(0, a.dims()[0] + b.dims()[0]));
  std::byte* to = both.Allocate(device.allocator());
  device.CopyRanges(std::array{CopyRange{to, a.raw_data(), a.bytes()},
                               CopyRange{to + a.bytes(), b.raw_data(), b.bytes()}});
  return both;
}

}  // namespace

SelectedRows SelectedRows::Merged(DeviceContext& device, const Tensor& ids, const Tensor& values,
                                  const Dims& dims, int64_t skip) {
  SelectedRows merged = {Tensor(DataType::kInt64, {ids.numel()}),
                         Tensor(values.dtype(), dims.With(0, ids.numel())), dims[0]};
  device.MergeRows(ScatterOf(ids, values, dims, skip),
                   reinterpret_cast<int64_t*>(merged.ids.Allocate(device.allocator())),
                   merged.values.Allocate(device.allocator()));
  return merged;
}

SelectedRows SelectedRows::Sum(DeviceContext& device, const SelectedRows& a,
                               const SelectedRows& b) {
  return Merged(device, Stacked(device, a.ids, b.ids), Stacked(device, a.values, b.values),
                a.dims());
}

Tensor SelectedRows::ToDense(DeviceContext& device) const {
  Tensor dense(values.dtype(), dims());
  std::byte* to = dense.Allocate(device.allocator());
  device.Zero(to, dense.bytes());
  device.AddRows(ScatterOf(ids, values, dims(), -1), to);
  return dense;
}

}  // namespace lodflow
