// Copies a box of elements between two layouts. Transposing, slicing, padding and tiling differ
// only in the strides. This transposes a [2, 3] matrix:
//
//   Box box;
//   box.Add({.size = 3, .from = 1, .to = 2});
//   box.Add({.size = 2, .from = 3, .to = 1});
//   CopyBox(device, box, x, y);
#pragma once

#include <utility>

#include "framework/dims.h"
#include "platform/for_each.h"

namespace lodflow {

struct Box {
  /// The strides count elements. One of 0 in `from` repeats.
  struct Axis {
    int64_t size;
    int64_t from;
    int64_t to;
  };

  /// Adds an axis inside those so far, or merges it with the last if the two run on.
  void Add(Axis axis) {
    count *= axis.size;
    if (axis.size == 1) return;
    Axis& last = axes[rank - 1];
    if (last.size == 1 || (last.from == axis.size * axis.from && last.to == axis.size * axis.to)) {
      last = {last.size * axis.size, axis.from, axis.to};
    } else {
      axes[rank++] = axis;
    }
  }

  /// The copy in the other direction.
  Box Reversed() const {
    Box box = *this;
    for (int i = 0; i < rank; ++i) std::swap(box.axes[i].from, box.axes[i].to);
    return box;
  }

  int64_t count = 1;
  int rank = 1;
  Axis axes[2 * Dims::kMaxRank] = {{1, 1, 1}};  ///< Tiling splits each axis in two.
};

inline namespace LODFLOW_TARGET {

template <class T>
void CopyBox(DeviceContext& device, const Box& box, const T* from, T* to) {
  if (box.count == 0) return;
  const Box::Axis line = box.axes[box.rank - 1];
  ForEachStrip(
      device, box.count / line.size, line.size, 1,
      LODFLOW_LAMBDA(int64_t item, int64_t first, int width) {
        const T* source = from + first * line.from;
        T* target = to + first * line.to;
        for (int i = box.rank - 2; i >= 0; --i) {
          const int64_t index = item % box.axes[i].size;
          item /= box.axes[i].size;
          source += index * box.axes[i].from;
          target += index * box.axes[i].to;
        }
        for (int j = 0; j < width; ++j) target[j * line.to] = source[j * line.from];
      });
}

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
