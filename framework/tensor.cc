#include "framework/tensor.h"

#include "platform/device_context_pool.h"
#include "platform/support/limits.h"

namespace lodflow {
namespace {

// An empty tensor costs no memory, but kernels still walk along its other axes, or keep a list of
// its rows. So those may be no larger than the axes of a tensor that memory can hold. A GPU may
// already hold more than the host could, and an empty XShape describes such a tensor.
void CheckEmpty(const Dims& dims, int64_t held_bytes = 0) {
  Dims filled = dims;
  for (int axis = 0; axis < dims.rank(); ++axis) filled[axis] = std::max<int64_t>(dims[axis], 1);
  LODFLOW_CHECK(filled.Product() <= std::max(MaxMemoryBytes().value, held_bytes),
                "the shape {} is empty, but its other sizes multiply to more than {}", dims,
                MaxMemoryBytes());
}

}  // namespace

Tensor::Tensor(DataType dtype, const Dims& dims, Buffer memory) : Tensor(dtype, dims) {
  CheckDims();
  if (numel_ == 0) CheckEmpty(dims_);
  LODFLOW_CHECK(bytes() <= memory.size(), "{} {} needs {} bytes, but the buffer has {}", dtype,
                dims, bytes(), memory.size());
  buffer_ = std::move(memory);
  data_ = buffer_.data();
  capacity_ = buffer_.size();
}

Place Tensor::place() const {
  if (!has_memory()) FailForMemory();
  return buffer_.place();
}

std::byte* Tensor::mutable_data(DataType dtype, Place place) {
  CheckDims();
  dtype_ = dtype;
  if (!has_memory() || buffer_.place() != place || bytes() > capacity_ || buffer_.is_immutable()) {
    DropMemory();
    Allocate(DeviceContextPool::AllocatorOf(place));
  }
  buffer_.Expose();
  return data_;
}

Tensor& Tensor::Resize(const Dims& dims) {
  numel_ = dims.Product();
  dims_ = dims;
  return *this;
}

Tensor Tensor::Reshape(Dims dims) const {
  CheckDims();
  const Dims wanted = dims;
  if (const int64_t* unknown = std::ranges::find(dims, kUnknown); unknown != dims.end()) {
    const int axis = static_cast<int>(unknown - dims.begin());
    if (const int64_t rest = dims.With(axis, 1).Product(); rest > 0) dims[axis] = numel_ / rest;
  }
  LODFLOW_CHECK(dims.is_set() && dims.Product() == numel_, "cannot reshape {} to {}", dims_,
                wanted);
  if (numel_ == 0) CheckEmpty(dims);
  return Tensor(*this).Resize(dims);
}

Tensor Tensor::Slice(int64_t begin, int64_t end) const {
  CheckDims();
  LODFLOW_CHECK(!dims_.is_scalar(), "a scalar has no rows to slice");
  LODFLOW_CHECK(0 <= begin && begin <= end && end <= dims_[0],
                "cannot slice rows [{}, {}) from a tensor of {} rows", begin, end, dims_[0]);
  raw_data();
  Tensor view = *this;
  view.Resize(dims_.With(0, end - begin));
  if (begin > 0) view.data_ += begin * row_bytes();
  view.capacity_ = view.bytes();
  return view;
}

Tensor& Tensor::ShareData(const Tensor& other) {
  other.raw_data();
  return *this = other;
}

void Tensor::CopyFrom(const Tensor& source, Place place) {
  const Tensor from = source;  // NOLINT(*-copy-initialization): `source` may be this tensor.
  const std::byte* contents = from.raw_data();
  if (buffer_ == from.buffer_) DropMemory();
  std::byte* to = Resize(from.dims_).mutable_data(from.dtype_, place);
  DeviceContext& device = DeviceContextPool::Get(from.place().is_host() ? place : from.place());
  const DeviceGuard guard(device);
  device.Copy(to, place, contents, from.place(), bytes());
  device.Wait();
}

std::byte* Tensor::Allocate(Allocator& allocator) {
  if (!has_memory()) {
    CheckDims();
    if (numel_ == 0) CheckEmpty(dims_, allocator.stats().reserved_bytes);
    buffer_ = allocator.Allocate(bytes());
    data_ = buffer_.data();
    capacity_ = buffer_.size();
  }
  return data_;
}

void Tensor::DropMemory() {
  buffer_ = {};
  data_ = nullptr;
  capacity_ = 0;
}

void Tensor::MoveTo(Place place, DeviceContext& device) {
  Tensor moved(dtype_, dims_);
  moved.Allocate(place == device.place() ? device.allocator()
                                         : DeviceContextPool::AllocatorOf(place));
  device.Copy(moved.data_, place, raw_data(), this->place(), bytes());
  *this = std::move(moved);
}

void Tensor::FailForMemory() const {
  LODFLOW_CHECK(has_memory(), "the tensor has no memory; call mutable_data first");
  Fail("the tensor was resized to {}, beyond its memory; call mutable_data again", dims_);
}

void Tensor::CheckDims() const {
  LODFLOW_CHECK(dims_.is_set(), "the tensor has no dims; call Resize first");
  LODFLOW_CHECK(numel_ != kUnknown, "the tensor's dims {} are not all known", dims_);
}

}  // namespace lodflow
