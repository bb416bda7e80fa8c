#include "operators/collective/exchanges.h"

#include <array>

namespace lodflow {
namespace {

void CopyTo(Context& ctx, std::byte* to, const Tensor& from) {
  if (from.bytes() > 0)
    ctx.device().Copy(to, ctx.place(), from.raw_data(), from.place(), from.bytes());
}

}  // namespace

void ExpectSummable(const Context& ctx, InputSlot slot) {
  const DataType type = ctx.TypeOf(slot);
  LODFLOW_CHECK(type == DataType::kFloat32 || type == DataType::kFloat64 ||
                    type == DataType::kInt32 || type == DataType::kInt64,
                "ranks cannot sum {}, which is {}; cast it first", ctx.Name(slot), type);
}

void ExpectAlikeOnAllRanks(DataType dtype, const Dims& dims) {
  ProcessGroup::Numbers mine(dims.begin(), dims.end());
  mine.push_back(static_cast<int64_t>(dtype));
  const auto all = ProcessGroup::Get().Exchange(mine);
  for (size_t r = 0; r < all.size(); ++r) {
    LODFLOW_CHECK(all[r] == mine, "rank {} has {} {} where this one has {} {}", r,
                  static_cast<DataType>(all[r].back()),
                  Dims(std::span(all[r].data(), all[r].size() - 1)), dtype, dims);
  }
}

LoDTensor CopyOnDevice(Context& ctx, const LoDTensor& tensor) {
  Tensor copy(tensor.dtype(), tensor.dims());
  CopyTo(ctx, copy.Allocate(ctx.device().allocator()), tensor);
  return {tensor.lod(), copy};
}

LoDTensor SumOverRanks(Context& ctx, const LoDTensor& tensor) {
  ExpectAlikeOnAllRanks(tensor.dtype(), tensor.dims());
  DeviceContext& device = ctx.device();
  LoDTensor sum = CopyOnDevice(ctx, tensor);
  ProcessGroup::Get().On(device).Sum(device, sum.dtype(), sum.Allocate(device.allocator()),
                                     sum.numel());
  return sum;
}

ProcessGroup::Numbers RowOffsets(int64_t rows) {
  ProcessGroup::Numbers offsets = {0};
  for (const ProcessGroup::Numbers& count : ProcessGroup::Get().Exchange(std::array{rows}))
    offsets.push_back(offsets.back() + count[0]);
  return offsets;
}

Tensor GatherRows(Context& ctx, const Tensor& mine, const ProcessGroup::Numbers& offsets) {
  DeviceContext& device = ctx.device();
  Tensor all(mine.dtype(), mine.dims().With(0, offsets.back()));
  std::byte* memory = all.Allocate(device.allocator());
  ProcessGroup::Numbers bytes = offsets;
  for (int64_t& offset : bytes) offset *= all.row_bytes();
  CopyTo(ctx, memory + bytes[ProcessGroup::Get().rank()], mine);
  ProcessGroup::Get().On(device).Gather(device, memory, bytes);
  return all;
}

}  // namespace lodflow
