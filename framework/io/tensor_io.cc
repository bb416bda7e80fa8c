#include "framework/io/tensor_io.h"

#include <algorithm>
#include <utility>

#include "framework/io/bytes.h"
#include "platform/support/limits.h"

#include "proto/program.pb.h"

namespace lodflow {
namespace {

void TakeVersion(ByteSource& source) {
  LODFLOW_CHECK(source.Take<uint32_t>() == 0,
                "it is not a tensor: it does not start with version 0");
}

LoD ReadLoD(ByteSource& source) {
  const auto count = source.Take<uint64_t>();
  LODFLOW_CHECK(std::cmp_less_equal(count, MaxLoDLevels().value),
                "it claims {} LoD levels, more than {}", std::to_string(count), MaxLoDLevels());
  LoD::Levels levels(count);
  for (auto& offsets : levels) {
    const std::string bytes = source.Take(source.Take<uint64_t>());
    for (std::string_view level = bytes; !level.empty();) offsets.push_back(Take<int64_t>(level));
  }
  return LoD(std::move(levels));
}

Tensor ReadTensor(ByteSource& source) {
  TakeVersion(source);
  proto::TensorDesc desc;
  LODFLOW_CHECK(desc.ParseFromString(source.Take(source.Take<uint32_t>())) && desc.has_data_type(),
                "the tensor's description is damaged");
  const std::optional<DataType> dtype = FindDataType(desc.data_type());
  LODFLOW_CHECK(dtype, "the element type {} is not supported",
                proto::VarType::Type_Name(desc.data_type()));
  Tensor tensor(*dtype, Dims(std::span(desc.dims().data(), desc.dims().size())).AtLeast1D());
  LODFLOW_CHECK(tensor.numel() >= 0, "the shape {} has a negative size", tensor.dims());
  source.Expect(tensor.bytes());
  const std::span<std::byte> data(tensor.Allocate(HostAllocator()), tensor.bytes());
  source.TakeInto(data.data(), data.size());
  LODFLOW_CHECK(*dtype != DataType::kBool ||
                    std::ranges::all_of(data, [](std::byte byte) { return byte <= std::byte{1}; }),
                "a bool is neither 0 nor 1");
  return tensor;
}

// All that comes before the elements.
std::string HeaderOf(const LoDTensor& tensor) {
  std::string header;
  Put(uint32_t{0}, header);
  Put(static_cast<uint64_t>(tensor.NumLevels()), header);
  for (int level = 0; level < tensor.NumLevels(); ++level) {
    const std::span<const int64_t> offsets = tensor.lod()[level];
    Put(uint64_t{offsets.size_bytes()}, header);
    Put(offsets.data(), offsets.size_bytes(), header);
  }
  proto::TensorDesc desc;
  desc.set_data_type(static_cast<proto::VarType::Type>(ToCode(tensor.dtype())));
  desc.mutable_dims()->Assign(tensor.dims().begin(), tensor.dims().end());
  Put(uint32_t{0}, header);
  Put(static_cast<int32_t>(desc.ByteSizeLong()), header);
  return header + desc.SerializeAsString();
}

std::string_view BytesOf(const Tensor& host) {
  return {reinterpret_cast<const char*>(host.raw_data()), static_cast<size_t>(host.bytes())};
}

}  // namespace

LoDTensor ReadLoDTensor(ByteSource& source) {
  TakeVersion(source);
  return {ReadLoD(source), ReadTensor(source)};
}

LoDTensor ReadLoDTensor(std::string_view& stream) {
  ByteSource source(stream);
  LoDTensor tensor = ReadLoDTensor(source);
  stream.remove_prefix(stream.size() - source.left());
  return tensor;
}

void WriteLoDTensor(const LoDTensor& tensor, const ByteSink& write) {
  write(HeaderOf(tensor));
  if (tensor.place().is_host()) return write(BytesOf(tensor));
  constexpr int64_t kPieceElements = int64_t{1} << 22;
  Tensor piece;
  for (int64_t begin = 0; begin < tensor.numel(); begin += kPieceElements) {
    const int64_t end = std::min(begin + kPieceElements, tensor.numel());
    piece.CopyFrom(tensor.Reshape({tensor.numel()}).Slice(begin, end), Place::Cpu());
    write(BytesOf(piece));
  }
}

void WriteLoDTensor(const LoDTensor& tensor, std::string& stream) {
  WriteLoDTensor(tensor, [&](std::string_view bytes) { stream += bytes; });
}

}  // namespace lodflow
