// What the two operators of a linear-chain CRF share. With K tags, Transition is [K + 2, K], and
//
//   score(path) = start[path[0]] + Σ emission[t][path[t]] + Σ move[path[t-1]][path[t]]
//                 + end[path[last]]
//
// A Team walks one sequence, and its lanes share the tags.
#pragma once

#include <limits>
#include <type_traits>

#include "operators/common/team_sums.h"
#include "operators/sequence/layout.h"
#include "platform/cpu/propagate.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

struct CrfOperator : Operator {
  CrfOperator(const OpDesc* desc, unsigned label_flags)
      : Operator(desc),
        label(Input("Label", "int64 tags: [T, 1], or padded [N, L].", label_flags)) {}
  InputSlot emission = Input("Emission", "The score of each tag: [T, K], or padded [N, L, K].");
  InputSlot transition = Input(
      "Transition", "[K + 2, K]: start scores, end scores, then at [2 + a, b] that of b after a.");
  InputSlot label;
  InputSlot length =
      Input("Length", "N lengths, if the inputs are padded.", kOptional | kHostValue);

  SequenceLayout Layout(Context& ctx) const { return {ctx, emission, length}; }

  /// Emission's shape without the tags: [T, 1] or [N, L].
  Dims StepDims(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(emission);
    return {dims[0], ctx.Has(length) ? dims[1] : 1};
  }

  SequenceLayout CheckInputs(Context& ctx) const {
    SequenceLayout layout = Layout(ctx);
    const Dims& dims = ctx.DimsOf(emission);
    LODFLOW_CHECK(dims.rank() == (layout.padded() ? 3 : 2) && dims.back() != 0,
                  "{} has the shape {}, but must be {} with at least one tag", ctx.Name(emission),
                  dims, layout.padded() ? "[N, L, K]" : "[T, K]");
    ctx.ExpectShape(transition, ctx.TypeOf(emission), {AddSizes(dims.back(), 2), dims.back()});
    if (!ctx.Has(label)) return layout;
    ctx.ExpectAligned(label, emission);
    Dims steps = StepDims(ctx);
    if (ctx.DimsOf(label).rank() == 1 && !layout.padded()) steps = {steps[0]};
    if (ctx.DimsOf(label).rank() == 3) steps.push_back(1);
    ctx.ExpectShape(label, DataType::kInt64, steps);
    if (!layout.padded() && ctx.Input<LoDTensor>(label).NumLevels() > 0) {
      ExpectSameLengths(ctx, label, emission);
    }
    return layout;
  }

  /// About what one sequence costs.
  int64_t Cost(Context& ctx, const Sequences& sequences) const {
    return ctx.DimsOf(emission).Product() / (sequences.count + 1) * ctx.DimsOf(emission).back() / 2;
  }
};

/// Below every finite score, but unlike -∞ safe to subtract.
template <class T>
inline constexpr T kLowestScore = std::numeric_limits<T>::lowest();

/// Transition, and the work on one vector of a value for each tag.
template <class T>
struct Chain {
  static constexpr bool kHasSimd = !kOnGpu && std::is_same_v<T, float>;

  Chain(const T* transition, int64_t tags)
      : start(transition), end(transition + tags), moves(transition + 2 * tags), tags(tags) {}

  /// Calls `visit(tag)` for this lane's tags.
  template <class Visit>
  LODFLOW_DEVICE void ForEachTag(Team team, const Visit& visit) const {
    for (int64_t tag = team.lane; tag < tags; tag += Team::kSize) visit(tag);
  }

  /// to[b] = Σ_a from[a] × matrix[a][b]. Each lane writes its own tags.
  LODFLOW_DEVICE void Multiply(Team team, const T* from, const T* matrix, T* to) const {
    if constexpr (kHasSimd) {
      if (tags >= simd::kMinToPropagate) return simd::PropagateSums(from, matrix, tags, to);
    }
    ForEachTag(team, [&](int64_t b) {
      T sum = 0;
      for (int64_t a = 0; a < tags; ++a) sum += from[a] * matrix[a * tags + b];
      to[b] = sum;
    });
  }

  /// to[b] = max_a from[a] + moves[a][b], likewise.
  LODFLOW_DEVICE void BestMoves(Team team, const T* from, T* to) const {
    if constexpr (kHasSimd) {
      if (tags >= simd::kMinToPropagate) return simd::PropagateMaxima(from, moves, tags, to);
    }
    ForEachTag(team, [&](int64_t b) {
      T best = -std::numeric_limits<T>::infinity();
      for (int64_t a = 0; a < tags; ++a) best = Max(best, from[a] + moves[a * tags + b]);
      to[b] = best;
    });
  }

  /// Subtracts the largest score from all, so that they keep their precision in a long sequence,
  /// and returns it. Afterwards any lane may read any of them.
  LODFLOW_DEVICE T Center(Team team, T* scores) const {
    const T max =
        Max(kLowestScore<T>, TeamMax<T>(team, tags, [&](int64_t tag) { return scores[tag]; }));
    ForEachTag(team, [&](int64_t tag) { scores[tag] -= max; });
    team.Sync();
    return max;
  }

  const T* start;
  const T* end;
  const T* moves;
  int64_t tags;
};

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
