// Softmax along one line of a tensor, for the kernels of ForEachRow.
#pragma once

#include <type_traits>

#include "operators/common/team_sums.h"
#include "platform/cpu/simd.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// Line `index` of the outer × inner lines that run along an axis.
struct Line {
  LODFLOW_DEVICE Line(AxisSplit axis, int64_t index, Team team)
      : first(index / axis.inner * axis.count * axis.inner + index % axis.inner),
        count(axis.count),
        stride(axis.inner),
        team(team) {}

  /// The position in the tensor of element `j`.
  LODFLOW_DEVICE int64_t operator[](int64_t j) const { return first + j * stride; }

  /// Calls `visit(position)` for this worker's share of the elements.
  template <class Visit>
  LODFLOW_DEVICE void ForEach(const Visit& visit) const {
    for (int64_t j = team.lane; j < count; j += Team::kSize) visit((*this)[j]);
  }

  /// The sum of `term(position)` over the whole line.
  template <class T, class Term>
  LODFLOW_DEVICE T Sum(const Term& term) const {
    return TeamSum<T>(team, count, [&](int64_t j) { return term((*this)[j]); });
  }

  /// The largest of the line's `values`, or NaN if one is.
  template <class T>
  LODFLOW_DEVICE T Largest(const T* values) const {
    return TeamMax<T>(team, count, [&](int64_t j) { return values[(*this)[j]]; });
  }

  int64_t first;
  int64_t count;
  int64_t stride;
  Team team;
};

/// softmax(x)[i] = exp(x[i] - max) / sum
template <class T>
struct Normalizer {
  T max;
  T sum;

  LODFLOW_DEVICE T NegativeLog(T x) const { return Log(sum) - (x - max); }
};

template <class T>
LODFLOW_DEVICE Normalizer<T> Softmax(const Line& line, const T* x, T* y) {
  const T max = line.Largest(x);
  const T sum = [&] {
    if constexpr (!kOnGpu && std::is_same_v<T, float>) {
      if (line.stride == 1)
        return simd::ShiftedExp(x + line.first, max, y + line.first, line.count);
    }
    return line.Sum<T>([&](int64_t i) { return y[i] = Exp(x[i] - max); });
  }();
  line.ForEach([&](int64_t i) { y[i] /= sum; });
  return {max, sum};
}

/// y × dy, for a probability and its gradient. If either is 0 it is masked, whatever the other is.
template <class T>
LODFLOW_DEVICE T Weighted(T y, T dy) {
  return (dy == 0 ? T(0) : y) * (y == 0 ? T(0) : dy);
}

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
