#include "framework/io/tensor_io.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "framework/io/bytes.h"
#include "platform/limits.h"

#include "proto/program.pb.h"

namespace lodflow {
namespace {

void TakeVersion(std::string_view& stream) {
  LODFLOW_CHECK(Take<uint32_t>(stream) == 0,
                "it is not a tensor: it does not start with version 0");
}

}  // namespace

Tensor ReadTensor(std::string_view& stream) {
  TakeVersion(stream);
  const std::string_view header = Take(stream, Take<uint32_t>(stream));
  proto::TensorDesc desc;
  LODFLOW_CHECK(desc.ParseFromString(std::string(header)) && desc.has_data_type(),
                "the tensor's description is damaged");
  const std::optional<DataType> dtype = FindDataType(desc.data_type());
  LODFLOW_CHECK(dtype, "the element type {} is not supported",
                proto::VarType::Type_Name(desc.data_type()));
  Tensor tensor(*dtype, desc.dims().empty()
                            ? Dims{1}
                            : Dims(std::span(desc.dims().data(), desc.dims().size())));
  LODFLOW_CHECK(tensor.numel() >= 0, "the shape {} has a negative size", tensor.dims());
  const std::string_view data = Take(stream, tensor.bytes());
  LODFLOW_CHECK(*dtype != DataType::kBool ||
                    std::ranges::all_of(data, [](char byte) { return byte == 0 || byte == 1; }),
                "a bool is neither 0 nor 1");
  std::memcpy(tensor.Allocate(HostAllocator()), data.data(), data.size());
  return tensor;
}

LoDTensor ReadLoDTensor(std::string_view& stream) {
  TakeVersion(stream);
  const auto count = Take<uint64_t>(stream);
  LODFLOW_CHECK(std::cmp_less_equal(count, MaxLoDLevels().value),
                "it claims {} LoD levels, more than {}", std::to_string(count), MaxLoDLevels());
  LoD::Levels levels(count);
  for (auto& offsets : levels) {
    std::string_view level = Take(stream, Take<uint64_t>(stream));
    while (!level.empty()) offsets.push_back(Take<int64_t>(level));
  }
  return {LoD(std::move(levels)), ReadTensor(stream)};
}

void WriteTensor(const Tensor& tensor, std::string& stream) {
  proto::TensorDesc desc;
  desc.set_data_type(static_cast<proto::VarType::Type>(ToCode(tensor.dtype())));
  desc.mutable_dims()->Assign(tensor.dims().begin(), tensor.dims().end());
  Tensor host = tensor;
  if (!tensor.place().is_host()) host.CopyFrom(tensor, Place::Cpu());
  Put(uint32_t{0}, stream);
  Put(static_cast<int32_t>(desc.ByteSizeLong()), stream);
  desc.AppendToString(&stream);
  Put(host.raw_data(), host.bytes(), stream);
}

void WriteLoDTensor(const LoDTensor& tensor, std::string& stream) {
  Put(uint32_t{0}, stream);
  Put(static_cast<uint64_t>(tensor.NumLevels()), stream);
  for (int level = 0; level < tensor.NumLevels(); ++level) {
    const std::span<const int64_t> offsets = tensor.lod()[level];
    Put(uint64_t{offsets.size_bytes()}, stream);
    Put(offsets.data(), offsets.size_bytes(), stream);
  }
  WriteTensor(tensor, stream);
}

}  // namespace lodflow
