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

/// The sum of `term(j)` for j in [0, count), by a team. A lone worker keeps several subtotals, so
/// that the compiler can vectorise the loop.
template <class T, class Term>
LODFLOW_DEVICE T TeamSum(Team team, int64_t count, const Term& term) {
  T sum = 0;
  int64_t j = team.lane;
  if constexpr (!kOnGpu) {
    constexpr int kLanes = 8;
    T lanes[kLanes] = {};
    for (; j + kLanes <= count; j += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(j + lane);
    }
    for (const T lane : lanes) sum += lane;
  }
  for (; j < count; j += Team::kSize) sum += term(j);
  return team.Sum(sum);
}

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
