// What operators do to the axes of a shape.
#pragma once

#include <bitset>
#include <span>
#include <vector>

#include "framework/dims.h"

namespace lodflow {

using AxisSet = std::bitset<Dims::kMaxRank>;

/// `axes` may count from the end.
inline AxisSet AxesOf(const Dims& dims, std::span<const int64_t> axes) {
  AxisSet set;
  for (const int64_t axis : axes) set[dims.Axis(axis)] = true;
  return set;
}

/// The axes of `dims` that are in the set, in ascending order.
inline std::vector<int64_t> ListOf(const Dims& dims, AxisSet axes) {
  std::vector<int64_t> list;
  for (int axis = 0; axis < dims.rank(); ++axis) {
    if (axes[axis]) list.push_back(axis);
  }
  return list;
}

/// With no axis left, the result is a scalar: [1].
inline Dims WithoutAxes(const Dims& dims, AxisSet axes) {
  Dims rest;
  for (int axis = 0; axis < dims.rank(); ++axis) {
    if (!axes[axis]) rest.push_back(dims[axis]);
  }
  return rest.AtLeast1D();
}

inline Dims WithoutAxis(const Dims& dims, int axis) {
  return WithoutAxes(dims, AxisSet().set(axis));
}

/// The shape that a reduction along `axes` leaves. If it keeps them, they have the size 1.
inline Dims Reduced(Dims dims, AxisSet axes, bool keep) {
  for (int axis = 0; axis < dims.rank(); ++axis) dims[axis] = axes[axis] ? 1 : dims[axis];
  return keep ? dims : WithoutAxes(dims, axes);
}

/// `axis` is a position in the result, and may count from its end.
inline Dims WithNewAxis(const Dims& dims, int64_t axis, int64_t size) {
  Dims longer = dims;
  longer.push_back(size);
  const int at = longer.Axis(axis);
  for (int i = dims.rank(); i > at; --i) longer[i] = dims[i - 1];
  return longer.With(at, size);
}

/// The distance between neighbours on each axis, in elements.
inline Dims StridesOf(const Dims& dims) {
  Dims strides = dims;
  for (int axis = 0; axis < dims.rank(); ++axis) {
    strides[axis] = dims.Product(axis + 1, dims.rank());
  }
  return strides;
}

}  // namespace lodflow
