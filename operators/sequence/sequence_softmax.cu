// A Team takes one sequence. A long one is first cut into pieces, which are then brought to a
// common scale, so that it does not hold up the rest.
#include <algorithm>
#include <cmath>

#include "framework/registry.h"
#include "operators/nn/softmax.h"
#include "operators/sequence/layout.h"

namespace lodflow {
namespace {

// Two levels: the pieces of each sequence, and the rows of each piece. Every piece will look at all
// others of its sequence, so they must not be too many.
LoD Cut(const Sequences& sequences, int64_t longest) {
  const int64_t piece = std::max<int64_t>(kOnGpu ? 256 : 2048, std::sqrt(longest));
  LoDBuilder lod(2);
  for (int64_t i = 0; i < sequences.count; ++i) {
    lod.AddLength(0, (sequences.Length(i) + piece - 1) / piece);
    for (int64_t left = sequences.Length(i); left > 0; left -= piece) {
      lod.AddLength(1, std::min(left, piece));
    }
  }
  return lod.Build();
}

struct Pieces {
  static constexpr int64_t kLongestWhole = 2048;

  Pieces(DeviceContext& device, const LoD& whole)
      : cut(LongestSequence(whole) > kLongestWhole),
        lod(cut ? Cut(SequencesOf(whole), LongestSequence(whole)) : whole),
        rows(SequencesOn(device, lod)),
        groups(cut ? Sequences{lod.OffsetsOn(device, 0), lod.NumElements()} : Sequences{}),
        cost(4 * (1 + lod.NumRows() / (rows.count + 1))) {}

  bool cut;
  LoD lod;
  Sequences rows;    // The rows of each piece.
  Sequences groups;  // The pieces of each sequence, if any was cut.
  int64_t cost;
};

LODFLOW_DEVICE inline Line LineOf(const Sequences& sequences, int64_t i, Team team) {
  Line line({1, sequences.Length(i), 1}, 0, team);
  line.first = sequences.First(i);
  return line;
}

struct SequenceSoftmax : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Sequences of scores: [T, 1] or [T].");
  OutputSlot out = Output("Out", "Probabilities, with X's shape and LoD.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    ctx.LoDOf(x);
    ExpectColumn(ctx, x);
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Pieces pieces(ctx.device(), ctx.LoDOf(x));
    const Sequences rows = pieces.rows;
    const Sequences groups = pieces.groups;
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    auto* parts = ctx.Scratch<Normalizer<T>>(rows.count);
    ForEachRow(
        ctx.device(), rows.count, pieces.cost, LODFLOW_LAMBDA(int64_t i, Team team) {
          const Normalizer<T> part = Softmax(LineOf(rows, i, team), in, result);
          if (team.lane == 0) parts[i] = part;
        });
    if (!pieces.cut) return;
    ForEachRow(
        ctx.device(), rows.count, pieces.cost, LODFLOW_LAMBDA(int64_t i, Team team) {
          constexpr T kMasked = -std::numeric_limits<T>::infinity();
          const Line group = LineOf(groups, groups.Holding(i), team);
          T max = kMasked;
          group.ForEach([&](int64_t k) { max = Max(max, parts[k].max); });
          max = team.Reduce(max, [](T a, T b) { return Max(a, b); });
          // A piece of nothing but -∞ has no softmax of its own, and no weight.
          const auto weight = [&](int64_t k) {
            return parts[k].max == kMasked ? T(0) : parts[k].sum * Exp(parts[k].max - max);
          };
          const T share = weight(i) / group.Sum<T>(weight);
          LineOf(rows, i, team).ForEach([&](int64_t j) {
            result[j] = share == 0 ? T(0) : result[j] * share;
          });
        });
  }
};

// dx = y (dy - Σ dy y)
struct SequenceSoftmaxGrad : Operator {
  using Operator::Operator;
  InputSlot out = Input("Out", "The forward result.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot din = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.LoDOf(out);
    ExpectColumn(ctx, out);
    ctx.ExpectSameShape(dout, out);
    ctx.ShareShape(out, din);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Pieces pieces(ctx.device(), ctx.LoDOf(out));
    const Sequences rows = pieces.rows;
    const Sequences groups = pieces.groups;
    const T* y = ctx.Read<T>(out);
    const T* dy = ctx.Read<T>(dout);
    T* dx = ctx.Write<T>(din);
    T* dots = pieces.cut ? ctx.Scratch<T>(rows.count) : nullptr;
    ForEachRow(
        ctx.device(), pieces.cut ? rows.count : 0, pieces.cost,
        LODFLOW_LAMBDA(int64_t i, Team team) {
          const T dot =
              LineOf(rows, i, team).Sum<T>([&](int64_t j) { return Weighted(y[j], dy[j]); });
          if (team.lane == 0) dots[i] = dot;
        });
    ForEachRow(
        ctx.device(), rows.count, pieces.cost, LODFLOW_LAMBDA(int64_t i, Team team) {
          const Line line = LineOf(rows, i, team);
          const T dot = dots == nullptr
                            ? line.Sum<T>([&](int64_t j) { return Weighted(y[j], dy[j]); })
                            : LineOf(groups, groups.Holding(i), team).Sum<T>([&](int64_t k) {
                                return dots[k];
                              });
          line.ForEach([&](int64_t j) { dx[j] = Weighted(y[j], dy[j] - dot); });
        });
  }
};

LODFLOW_DIFFERENTIABLE(sequence_softmax, SequenceSoftmax, SequenceSoftmaxGrad,
                       "The softmax within each last-level sequence.");

}  // namespace
}  // namespace lodflow
