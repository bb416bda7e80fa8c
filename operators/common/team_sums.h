// Reductions of `term(j)` for j in [0, count), by a Team of ForEachRow. All its workers must call
// them, and all get the result.
#pragma once

#include <limits>

#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// This worker's part of the sum over [begin, end). A lone one keeps several subtotals, so that the
/// compiler can vectorise the loop.
template <class T, class Term>
LODFLOW_DEVICE T WorkerSum(Team team, int64_t begin, int64_t end, const Term& term) {
  T sum = 0;
  int64_t j = begin + team.lane;
  if constexpr (!kOnGpu) {
    constexpr int kLanes = 8;
    T lanes[kLanes] = {};
    for (; j + kLanes <= end; j += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(j + lane);
    }
    for (const T lane : lanes) sum += lane;
  }
  for (; j < end; j += Team::kSize) sum += term(j);
  return sum;
}

/// Blocks of terms are added in T, and their sums in double, so that rounding does not grow with
/// `count`.
template <class T, class Term>
LODFLOW_DEVICE T TeamSum(Team team, int64_t count, const Term& term) {
  constexpr int64_t kBlock = kOnGpu ? 1024 : 256;
  double total = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    total += WorkerSum<T>(team, first, Min(first + kBlock, count), term);
  }
  return team.Sum(static_cast<T>(total));
}

/// `combine` of `none` and this worker's terms in [begin, end), in any order. A lone worker keeps
/// several partial results, so that the compiler can vectorise the loop.
template <class T, class Combine, class Term>
LODFLOW_DEVICE T WorkerReduce(Team team, int64_t begin, int64_t end, T none, const Combine& combine,
                              const Term& term) {
  constexpr int kLanes = 16;
  T value = none;
  int64_t j = begin + team.lane;
  if (!kOnGpu && end - j >= 2 * kLanes) {
    T lanes[kLanes];
    for (T& lane : lanes) lane = none;
    for (; j + kLanes <= end; j += kLanes) {
      for (int i = 0; i < kLanes; ++i) lanes[i] = combine(lanes[i], term(j + i));
    }
    for (const T lane : lanes) value = combine(value, lane);
  }
  for (; j < end; j += Team::kSize) value = combine(value, term(j));
  return value;
}

/// NaN if any term is, and -∞ if there are none.
template <class T, class Term>
LODFLOW_DEVICE T TeamMax(Team team, int64_t count, const Term& term) {
  T max = -std::numeric_limits<T>::infinity();
  if constexpr (!kOnGpu) {
    const auto larger = [](T a, T b) {
      const T extreme = a < b ? b : a;  // Two selections, and no branch.
      return b != b ? b : extreme;
    };
    // A short loop is faster below.
    if (count >= 32) return WorkerReduce(team, 0, count, max, larger, term);
  }
  bool nan = false;  // Kept apart, so that the loop has no branch.
  for (int64_t j = team.lane; j < count; j += Team::kSize) {
    const T value = term(j);
    max = max > value ? max : value;
    nan |= value != value;
  }
  return team.Reduce(nan ? std::numeric_limits<T>::quiet_NaN() : max,
                     [](T a, T b) { return Max(a, b); });
}

/// √(Σ term² + epsilon). If the squares overflow or underflow, they are taken again in units of
/// the largest term.
template <class T, class Term>
LODFLOW_DEVICE double TeamNorm(Team team, int64_t count, T epsilon, const Term& term) {
  using Limits = std::numeric_limits<T>;
  const T sum = epsilon + TeamSum<T>(team, count, [&](int64_t j) { return term(j) * term(j); });
  if (sum >= Limits::min() / Limits::epsilon() && sum <= Limits::max()) return Sqrt(sum);

  const T unit =
      Max(TeamMax<T>(team, count, [&](int64_t j) { return Abs(term(j)); }), Sqrt(Abs(epsilon)));
  if (unit == 0 || unit > Limits::max()) return unit;
  const T scaled = TeamSum<T>(team, count, [&](int64_t j) {
    const T ratio = term(j) / unit;
    return ratio * ratio;
  });
  return static_cast<double>(unit) * Sqrt(scaled + epsilon / unit / unit);
}

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
