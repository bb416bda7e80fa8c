#pragma once

#include "operators/common/axes.h"
#include "operators/common/box_copy.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// Evenly spaced indices on each axis of a tensor, as Python's x[start:end:step] selects them. It
/// starts as the whole tensor. Its elements are *packed* if they are a tensor of their own.
struct Selection {
  explicit Selection(const Dims& dims) : whole(dims), sizes(dims) { steps.fill(1); }

  void Narrow(int axis, int64_t first, int64_t count, int64_t step = 1) {
    firsts[axis] = first;
    sizes[axis] = count;
    steps[axis] =
        count > 1 ? step : 1;  // A step that is never taken may be large enough to overflow.
  }

  /// The position of the first element in the tensor.
  int64_t Offset() const {
    const Dims strides = StridesOf(whole);
    int64_t offset = 0;
    for (int axis = 0; axis < whole.rank(); ++axis) offset += firsts[axis] * strides[axis];
    return sizes.Product() > 0 ? offset : 0;
  }

  /// `packed` has the selection's sizes, or 1 where it is repeated.
  Box From(const Dims& packed) const {
    const Dims from = StridesOf(packed);
    const Dims to = StridesOf(whole);
    Box box;
    for (int i = 0; i < sizes.rank(); ++i) {
      box.Add({sizes[i], packed[i] == 1 ? 0 : from[i], steps[i] * to[i]});
    }
    return box;
  }

  template <class T>
  void Take(DeviceContext& device, const T* tensor, T* packed) const {
    CopyBox(device, From(sizes).Reversed(), tensor + Offset(), packed);
  }
  template <class T>
  void Put(DeviceContext& device, const T* packed, const Dims& dims, T* tensor) const {
    CopyBox(device, From(dims), packed, tensor + Offset());
  }

  Dims whole;
  Dims sizes;
  std::array<int64_t, Dims::kMaxRank> firsts = {};
  std::array<int64_t, Dims::kMaxRank> steps;
};

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
