#include "api/c/tensors.h"

#include <algorithm>
#include <array>

namespace lodflow::c {
namespace {

using enum DataType;

// In the order of LODFLOW_FLOAT32 and the others.
constexpr std::array kTypes = {kFloat32, kFloat64, kFloat16, kBFloat16, kInt64,
                               kInt32,   kInt8,    kUInt8,   kBool};
static_assert(kTypes.size() == kNumDataTypes && LODFLOW_MAX_RANK == Dims::kMaxRank);

LoD LoDOf(const lodflow_tensor& tensor) {
  if (tensor.offsets == nullptr) {
    LODFLOW_CHECK(tensor.num_sequences == 0, "it has {} sequences, but no offsets",
                  tensor.num_sequences);
    return {};
  }
  LODFLOW_CHECK(tensor.lod_level >= 0 && tensor.lod_level <= LoD::kMaxLevels, "its lod_level is {}",
                tensor.lod_level);
  LoD::Levels levels(std::max(tensor.lod_level, 1));
  const int64_t* next = tensor.offsets;
  int64_t count = tensor.num_sequences;
  for (auto& level : levels) {
    LODFLOW_CHECK(count >= 0, "it has {} sequences", count);
    level.assign(next, next + count + 1);
    next += count + 1;
    count = level.back();
  }
  return LoD(std::move(levels));
}

LoDTensor CheckedCopy(const lodflow_tensor& tensor) {
  LODFLOW_CHECK(tensor.dtype >= 1 && tensor.dtype <= kNumDataTypes,
                "its dtype is {}, and not LODFLOW_FLOAT32 or another type", tensor.dtype);
  LODFLOW_CHECK(tensor.rank >= 0 && tensor.rank <= LODFLOW_MAX_RANK, "its rank is {}", tensor.rank);
  const Dims dims = Dims(std::span(tensor.shape, tensor.rank)).AtLeast1D();
  LODFLOW_CHECK(std::ranges::min(dims) >= 0, "its shape {} has a negative size", dims);
  LoDTensor copy(LoDOf(tensor), Tensor(kTypes[tensor.dtype - 1], dims));
  LODFLOW_CHECK(tensor.data != nullptr || copy.numel() == 0, "its data is NULL");
  const std::span bytes(static_cast<const std::byte*>(tensor.data), copy.bytes());
  LODFLOW_CHECK(copy.dtype() != kBool ||
                    std::ranges::all_of(bytes, [](std::byte byte) { return byte <= std::byte{1}; }),
                "a bool is neither 0 nor 1");
  std::ranges::copy(bytes, copy.Allocate(HostAllocator()));
  return copy;
}

}  // namespace

LoDTensor CopyOf(const lodflow_tensor& tensor) {
  try {
    return CheckedCopy(tensor);
  } catch (const Error& error) {
    Fail("input '{}': {}", tensor.name, error.what());
  }
}

lodflow_tensor Declaration(const std::string& name, DataType dtype, const Dims& dims,
                           int lod_level) {
  lodflow_tensor declared = {
      .name = name.c_str(),
      .dtype = static_cast<int32_t>(std::ranges::find(kTypes, dtype) - kTypes.begin() + 1),
      .rank = dims.rank(),
      .lod_level = lod_level};
  std::ranges::copy(dims, declared.shape);
  return declared;
}

void Views::Show(std::span<const std::string> names, std::span<const LoDTensor> tensors) {
  names_.assign(names.begin(), names.end());
  offsets_.resize(tensors.size());
  views_.resize(tensors.size());
  for (size_t k = 0; k < tensors.size(); ++k) {
    const LoDTensor& tensor = tensors[k];
    views_[k] = Declaration(names_[k], tensor.dtype(), tensor.dims(), tensor.NumLevels());
    views_[k].data = tensor.raw_data();
    if (tensor.NumLevels() == 0) continue;
    offsets_[k].clear();
    for (int level = 0; level < tensor.NumLevels(); ++level)
      offsets_[k].insert(offsets_[k].end(), tensor.lod()[level].begin(), tensor.lod()[level].end());
    views_[k].offsets = offsets_[k].data();
    views_[k].num_sequences = tensor.NumElements();
  }
}

}  // namespace lodflow::c
