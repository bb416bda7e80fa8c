#pragma once

#include <array>
#include <cstdint>

#include "framework/tensor.h"
#include "platform/host_device.h"

namespace lodflow {

/// Two shapes lined up as the elementwise operators do it, all of the same rank.
struct Alignment {
  Dims x;
  Dims y;
  Dims out;
};

/// The first axis of the shorter shape meets axis `axis` of the other; -1 aligns them at the right.
Alignment Align(const Dims& x, const Dims& y, int axis);

/// Whether the first axes of the two shapes meet, so that each row is paired with a row.
inline bool RowsMeet(const Dims& x, const Dims& y, int axis) {
  return axis == 0 || x.rank() == y.rank();
}

/// How a tensor is stretched to a larger shape. Neighbouring axes that are both stretched, or both
/// not, count as one, so the two kinds alternate.
struct Broadcast {
  /// Not stretched.
  Broadcast() = default;
  Broadcast(const Dims& from, const Dims& to);

  LODFLOW_HOST_DEVICE bool Stretches(int axis) const { return (axis % 2 == 0) == first_stretched; }

  /// The element of the tensor that lands on element `i` of the larger shape.
  LODFLOW_HOST_DEVICE int64_t Source(int64_t i) const {
    if (rank == 0) return i;
    int64_t source = 0;
    int64_t stride = 1;
    for (int axis = 0; axis < rank; ++axis) {
      if (!Stretches(axis)) {
        source += i % sizes[axis] * stride;
        stride *= sizes[axis];
      }
      i /= sizes[axis];
    }
    return source;
  }

  /// The gradient of stretching: sums `stretched` into `out`.
  void SumBack(DeviceContext& device, const Tensor& stretched, void* out) const;

  int rank = 0;  ///< 0 if nothing is stretched.
  bool first_stretched = false;
  std::array<int64_t, Dims::kMaxRank> sizes;  ///< Innermost first.
};

/// An input of elementwise work. One that the formula does not read has no data.
template <class T>
struct Operand {
  const T* data = nullptr;
  Broadcast broadcast;

  LODFLOW_HOST_DEVICE T operator[](int64_t i) const {
    return data != nullptr ? data[broadcast.Source(i)] : T(0);
  }
};

}  // namespace lodflow
