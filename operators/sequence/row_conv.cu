// Out[t] = Σ_k X[t + k] * Filter[k], over the steps inside the sequence.
#include "framework/registry.h"
#include "operators/sequence/positions.h"
#include "platform/expression.h"

namespace lodflow {
namespace {

struct RowConvBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A batch of sequences [T, D], or N of equal length [N, L, D].");
  InputSlot filter = Input("Filter", "[K, D].");

  bool IsDense(Context& ctx) const { return ctx.DimsOf(x).rank() == 3; }

  void CheckInputs(Context& ctx) const {
    if (!IsDense(ctx)) {
      ctx.LoDOf(x);
      ctx.ExpectShape(x, ctx.TypeOf(x), {kUnknown, kUnknown});
    }
    ctx.ExpectShape(filter, ctx.TypeOf(x), {kUnknown, ctx.DimsOf(x).back()});
  }

  LoD Steps(Context& ctx) const {
    if (!IsDense(ctx)) return ctx.LoDOf(x);
    LoDBuilder lod(1);
    for (int64_t i = 0; i < ctx.DimsOf(x)[0]; ++i) lod.AddLength(0, ctx.DimsOf(x)[1]);
    return lod.Build();
  }

  // result[t] = Σ_k in[t + k × direction] * Filter[k]
  template <class T>
  void Convolve(Context& ctx, const T* in, int64_t direction, T* result) const {
    const int64_t taps = ctx.DimsOf(filter)[0];
    const int64_t width = ctx.DimsOf(filter)[1];
    const T* weights = ctx.Read<T>(filter);
    ForEachPosition(
        ctx.device(), Steps(ctx), width, taps, LODFLOW_LAMBDA(const Position& p) {
          T* __restrict__ to = result + p.row * width;
          for (int64_t j = p.first; j < p.last; ++j) to[j] = 0;
          const int64_t reach = Min(taps, direction > 0 ? p.end - p.row : p.row - p.begin + 1);
          for (int64_t k = 0; k < reach; ++k) {
            const T* from = in + (p.row + k * direction) * width;
            for (int64_t j = p.first; j < p.last; ++j) to[j] += from[j] * weights[k * width + j];
          }
        });
  }
};

struct RowConv : RowConvBase {
  using RowConvBase::RowConvBase;
  OutputSlot out = Output("Out", "The result, with X's shape and LoD.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx);
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    Convolve(ctx, ctx.Read<T>(x), 1, ctx.Write<T>(out));
  }
};

struct RowConvGrad : RowConvBase {
  using RowConvBase::RowConvBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dfilter = Output("Filter@GRAD", "The gradient of Filter.", kOptional);

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx);
    ctx.ExpectSameShape(dout, x);
    ctx.ShareShape(x, dx);
    ctx.ShareShape(filter, dfilter);
  }

  // The filter's gradient is summed over blocks of rows, and then over the blocks.
  template <class T>
  void Compute(Context& ctx) const {
    constexpr int64_t kBlock = 128;
    const T* dy = ctx.Read<T>(dout);
    if (ctx.Wants(dx)) Convolve(ctx, dy, -1, ctx.Write<T>(dx));
    if (!ctx.Wants(dfilter)) return;
    const LoD lod = Steps(ctx);
    const Sequences sequences = SequencesOn(ctx.device(), lod);
    const int64_t rows = lod.NumRows();
    const int64_t blocks = (rows + kBlock - 1) / kBlock;
    const int64_t taps = ctx.DimsOf(filter)[0];
    const int64_t width = ctx.DimsOf(filter)[1];
    const T* in = ctx.Read<T>(x);
    T* parts = ctx.Scratch<T>(blocks * taps * width);
    ForEachStrip(
        ctx.device(), blocks * taps, width, kBlock,
        LODFLOW_LAMBDA(int64_t item, int64_t first, int count) {
          const int64_t k = item % taps;
          const int64_t top = item / taps * kBlock;
          T sums[kStripWidth] = {};
          for (int64_t t = top, s = sequences.Holding(top); t < Min(rows, top + kBlock); ++t) {
            while (sequences.offsets[s + 1] <= t) ++s;
            if (t + k >= sequences.offsets[s + 1]) continue;
            const int64_t at = t * width + first;
            for (int j = 0; j < count; ++j) sums[j] += dy[at + j] * in[at + k * width + j];
          }
          for (int j = 0; j < count; ++j) parts[item * width + first + j] = sums[j];
        });
    ctx.device().SumAxis(kTypeOf<T>, parts, {1, blocks, taps * width}, 1, ctx.Write<T>(dfilter));
  }
};

LODFLOW_DIFFERENTIABLE(
    row_conv, RowConv, RowConvGrad,
    "A look-ahead convolution of each column: Out[t] = Σ_k X[t + k] * Filter[k].");

}  // namespace
}  // namespace lodflow
