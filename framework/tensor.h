//   Tensor x;
//   float* values = x.mutable_data<float>({2, 3}, Place::Cpu());
//   Tensor second_row = x.Slice(1, 2);  // A view.
//   Tensor on_gpu;
//   on_gpu.CopyFrom(x, Place::Cuda());
#pragma once

#include <cstddef>
#include <cstdint>

#include "framework/dims.h"
#include "platform/data_type.h"
#include "platform/device_context.h"
#include "platform/memory/buffer.h"
#include "platform/place.h"

namespace lodflow {

/// A dense row-major array. Copying a Tensor makes another view of the same memory.
class Tensor {
 public:
  Tensor() = default;
  /// A shape and a type, with no memory yet.
  Tensor(DataType dtype, const Dims& dims) : dims_(dims), numel_(dims.Product()), dtype_(dtype) {}
  /// A view of the start of `memory`, such as a Buffer::External.
  Tensor(DataType dtype, const Dims& dims, Buffer memory);

  const Dims& dims() const { return dims_; }
  int64_t numel() const { return numel_; }
  DataType dtype() const { return dtype_; }
  int64_t bytes() const { return numel_ * SizeOf(dtype_); }
  /// The size of one index of axis 0.
  int64_t row_bytes() const { return dims_.Product(1, dims_.rank()) * SizeOf(dtype_); }

  bool has_memory() const { return data_ != nullptr; }
  Place place() const;
  const Buffer& buffer() const { return buffer_; }

  template <class T>
  const T* data() const {
    LODFLOW_CHECK(kTypeOf<T> == dtype_ || !has_memory(), "the tensor holds {}, not {}", dtype_,
                  kTypeOf<T>);
    return reinterpret_cast<const T*>(raw_data());
  }
  const std::byte* raw_data() const {
    if (data_ == nullptr || bytes() > capacity_) FailForMemory();
    return data_;
  }

  /// Memory on `place` for the present dims: the tensor's own if that is large enough, else new.
  template <class T>
  T* mutable_data(Place place) {
    return reinterpret_cast<T*>(mutable_data(kTypeOf<T>, place));
  }
  template <class T>
  T* mutable_data(const Dims& dims, Place place) {
    return Resize(dims).mutable_data<T>(place);
  }
  std::byte* mutable_data(DataType dtype, Place place);

  /// Changes the dims and leaves the memory alone.
  Tensor& Resize(const Dims& dims);
  /// A view with other dims and as many elements. One size may be -1, to be worked out.
  Tensor Reshape(Dims dims) const;
  /// A view of rows [begin, end).
  Tensor Slice(int64_t begin, int64_t end) const;
  /// Becomes a view of `other`.
  Tensor& ShareData(const Tensor& other);
  /// Becomes a copy of `source` on `place`, and waits until it is.
  void CopyFrom(const Tensor& source, Place place);

  // For the runtime, which knows when memory is written and so may cache what derives from it.

  /// The tensor's memory, or new memory from `allocator` if it has none.
  std::byte* Allocate(Allocator& allocator);
  /// Keeps the shape and type, and lets go of the memory.
  void DropMemory();
  /// Takes new memory on `place` and queues a copy of the contents on `device`.
  void MoveTo(Place place, DeviceContext& device);

 private:
  [[noreturn]] void FailForMemory() const;
  void CheckDims() const;

  Dims dims_;
  int64_t numel_ = 0;
  Buffer buffer_;
  std::byte* data_ = nullptr;
  int64_t capacity_ = 0;
  DataType dtype_ = DataType::kFloat32;
};

}  // namespace lodflow
