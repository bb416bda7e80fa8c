// Each row's window of K rows is laid out as one row of K × D values. The convolution is then a
// single matrix product with Filter.
#include <algorithm>

#include "framework/registry.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

struct Window {
  int64_t length;
  int64_t start;
  int64_t width;
  // The rows of PaddingData that stand before a sequence, and after it.
  int64_t before, after;

  // Adds up what the windows of the sequence [begin, end) hold of `row`, which may lie outside it.
  template <class T>
  LODFLOW_DEVICE void Collect(const T* windows, int64_t begin, int64_t end, int64_t row,
                              int64_t first, int64_t last, T* to) const {
    for (int64_t j = first; j < last; ++j) to[j] = 0;
    for (int64_t k = 0; k < length; ++k) {
      const int64_t reader = row - start - k;
      if (reader < begin || reader >= end) continue;
      const T* from = windows + (reader * length + k) * width;
      for (int64_t j = first; j < last; ++j) to[j] += from[j];
    }
  }
};

struct SequenceConvBase : Operator {
  using Operator::Operator;
  int length = RequiredAttr<int>("contextLength", "K, the number of rows in a window.");
  int start = Attr("contextStart", 0, "Where a window starts, from its own row.");
  int stride = Attr("contextStride", 1, "Must be 1.");
  bool trainable = Attr("paddingTrainable", false,
                        "Whether rows outside a sequence come from PaddingData, or are zero.");
  InputSlot x = Input("X", "A batch of sequences: [T, D].");
  InputSlot filter = Input("Filter", "[K × D, M].");
  InputSlot padding = Input("PaddingData", "The rows before a sequence, then those after it.",
                            trainable ? 0 : kOptional | kShapeOnly | kMayBeUnset);

  Window WindowOf(Context& ctx) const {
    return {length, start, ctx.DimsOf(x)[1], std::max<int64_t>(0, -int64_t{start}),
            std::max<int64_t>(0, int64_t{start} + length - 1)};
  }

  Dims OutDims(Context& ctx) const {
    LODFLOW_CHECK(length > 0, "contextLength is {}, but must be positive", length);
    LODFLOW_CHECK(stride == 1, "contextStride is {}, but must be 1", stride);
    ctx.LoDOf(x);
    const DataType type = ctx.TypeOf(x);
    ctx.ExpectShape(x, type, {kUnknown, kUnknown});
    const Window window = WindowOf(ctx);
    ctx.ExpectShape(filter, type, {Dims{length, window.width}.Product(), kUnknown});
    if (trainable) ctx.ExpectShape(padding, type, {window.before + window.after, window.width});
    return {ctx.DimsOf(x)[0], ctx.DimsOf(filter)[1]};
  }

  template <class T>
  const T* Windows(Context& ctx) const {
    const Window w = WindowOf(ctx);
    const T* in = ctx.Read<T>(x);
    const T* outside = trainable ? ctx.Read<T>(padding) : nullptr;
    T* windows = ctx.Scratch<T>(ctx.DimsOf(x).Product() * w.length);
    ForEachPosition(
        ctx.device(), ctx.LoDOf(x), w.width, w.length, LODFLOW_LAMBDA(const Position& p) {
          for (int64_t k = 0; k < w.length; ++k) {
            const int64_t row = p.row + w.start + k;
            const bool inside = row >= p.begin && row < p.end;
            T* to = windows + (p.row * w.length + k) * w.width;
            if (!inside && outside == nullptr) {
              for (int64_t j = p.first; j < p.last; ++j) to[j] = 0;
              continue;
            }
            const int64_t beyond = row - (row < p.begin ? p.begin : p.end);
            const T* from = inside ? in + row * w.width : outside + (w.before + beyond) * w.width;
            for (int64_t j = p.first; j < p.last; ++j) to[j] = from[j];
          }
        });
    return windows;
  }
};

struct SequenceConv : SequenceConvBase {
  using SequenceConvBase::SequenceConvBase;
  OutputSlot out = Output("Out", "[T, M], with X's LoD.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override { ctx.ShareShape(x, out, OutDims(ctx)); }

  template <class T>
  void Compute(Context& ctx) const {
    const auto& weights = ctx.Input<Tensor>(filter);
    ctx.device().Multiply({kTypeOf<T>, ctx.DimsOf(x)[0], weights.dims()[1], weights.dims()[0],
                           Windows<T>(ctx), false, weights.raw_data(), false, ctx.Write<T>(out),
                           &weights.buffer()});
  }
};

struct SequenceConvGrad : SequenceConvBase {
  using SequenceConvBase::SequenceConvBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dfilter = Output("Filter@GRAD", "The gradient of Filter.", kOptional);
  OutputSlot dpadding = Output("PaddingData@GRAD", "The gradient of PaddingData.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), OutDims(ctx));
    ctx.ShareShape(x, dx);
    ctx.ShareShape(filter, dfilter);
    if (ctx.Wants(dpadding)) ctx.ShareShape(padding, dpadding);
  }

  template <class T>
  void CollectPadding(Context& ctx, const T* dwindows) const {
    const Window w = WindowOf(ctx);
    const Sequences sequences = SequencesOn(ctx.device(), ctx.LoDOf(x));
    const int64_t rows = w.before + w.after;
    T* parts = ctx.Scratch<T>(sequences.count * rows * w.width);
    ForEachStrip(
        ctx.device(), sequences.count * rows, w.width, w.length,
        LODFLOW_LAMBDA(int64_t item, int64_t first, int count) {
          const int64_t begin = sequences.offsets[item / rows];
          const int64_t end = sequences.offsets[item / rows + 1];
          const int64_t beyond = item % rows - w.before;
          w.Collect(dwindows, begin, end, (beyond < 0 ? begin : end) + beyond, first, first + count,
                    parts + item * w.width);
        });
    ctx.device().SumAxis(kTypeOf<T>, parts, {1, sequences.count, rows * w.width}, 1,
                         ctx.Write<T>(dpadding));
  }

  template <class T>
  void Compute(Context& ctx) const {
    const auto& weights = ctx.Input<Tensor>(filter);
    const int64_t rows = ctx.DimsOf(x)[0];
    const int64_t inputs = weights.dims()[0];
    const int64_t outputs = weights.dims()[1];
    if (ctx.Wants(dfilter)) {
      ctx.device().Multiply({kTypeOf<T>, inputs, outputs, rows, Windows<T>(ctx), true,
                             ctx.Read<T>(dout), false, ctx.Write<T>(dfilter)});
    }
    if (!trainable) ctx.WriteZeroBytes(dpadding);
    const bool to_padding = trainable && ctx.Wants(dpadding);
    if (!ctx.Wants(dx) && !to_padding) return;

    T* dwindows = ctx.Scratch<T>(rows * inputs);
    ctx.device().Multiply({kTypeOf<T>, rows, inputs, outputs, ctx.Read<T>(dout), false,
                           weights.raw_data(), true, dwindows, &weights.buffer()});
    if (to_padding) CollectPadding(ctx, dwindows);
    if (!ctx.Wants(dx)) return;
    const Window w = WindowOf(ctx);
    T* result = ctx.Write<T>(dx);
    ForEachPosition(
        ctx.device(), ctx.LoDOf(x), w.width, w.length, LODFLOW_LAMBDA(const Position& p) {
          w.Collect(dwindows, p.begin, p.end, p.row, p.first, p.last, result + p.row * w.width);
        });
  }
};

LODFLOW_DIFFERENTIABLE(
    sequence_conv, SequenceConv, SequenceConvGrad,
    "A convolution along each last-level sequence: Out[t] = Σ_k X[t + contextStart + "
    "k] · Filter[k × D : (k + 1) × D].");

}  // namespace
}  // namespace lodflow
