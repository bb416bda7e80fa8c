// Loops and sums for kernels that treat one axis specially: the channels, or the classes.
#pragma once

#include "framework/context.h"
#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

template <class Body>
struct AlongAxis {
  AxisSplit axis;
  Body body;

  LODFLOW_DEVICE void operator()(int64_t line, int64_t first, int width) const {
    if (axis.inner == 1) {
      for (int64_t j = first; j < first + width; ++j) body(line * axis.count + j, j);
    } else {
      const int64_t j = line % axis.count;
      for (int64_t k = first; k < first + width; ++k) body(line * axis.inner + k, j);
    }
  }
};

/// Calls `body(i, j)` for each element i of a tensor, where j is its index on the axis.
template <class Body>
void ForEachAlong(DeviceContext& device, AxisSplit axis, const Body& body) {
  const bool last = axis.inner == 1;
  ForEachStrip(device, last ? axis.outer : axis.outer * axis.count, last ? axis.count : axis.inner,
               2, AlongAxis<Body>{axis, body});
}

/// out[j] = scale × the sum of all elements whose index on the axis is j.
template <class T>
void SumAround(Context& ctx, const T* in, AxisSplit axis, double scale, T* out) {
  if (axis.inner != 1) {
    T* lines = ctx.Scratch<T>(axis.outer * axis.count);
    ctx.device().SumAxis(kTypeOf<T>, in, {axis.outer * axis.count, axis.inner, 1}, 1, lines);
    in = lines;
  }
  ctx.device().SumAxis(kTypeOf<T>, in, {1, axis.outer, axis.count}, scale, out);
}

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
