// Out[t] = Σ_k X[t × stride + k × dilation - paddings[0]] · Filter[k], within each sequence.
//
// The im2col matrix has a row for each row of Out, laid out as [group, k, channel], so that each
// group is one GEMM. A depthwise convolution has no sum over channels, and needs no GEMM.
#include "framework/registry.h"
#include "operators/sequence/positions.h"

namespace lodflow {
namespace {

struct Taps {
  int64_t count, stride, dilation, before;
  int64_t channels;
  int64_t group_width;  // In the im2col matrix.
  Sequences in, out;

  // The row of X under tap k of a row of Out, or -1 in the padding.
  LODFLOW_DEVICE int64_t Source(const Position& p, int64_t k) const {
    const int64_t step = (p.row - p.begin) * stride + k * dilation - before;
    return step >= 0 && step < in.Length(p.sequence) ? in.First(p.sequence) + step : -1;
  }
  // The row of Out whose tap k is on a row of X, or -1.
  LODFLOW_DEVICE int64_t Reader(const Position& p, int64_t k) const {
    const int64_t start = p.row - p.begin + before - k * dilation;
    const bool read = start >= 0 && start % stride == 0 && start / stride < out.Length(p.sequence);
    return read ? out.First(p.sequence) + start / stride : -1;
  }
  // Calls `visit(offset, begin, end)` for the channels of each group. Channel j of tap k is at
  // offset + j in the im2col matrix.
  template <class Visit>
  LODFLOW_DEVICE void ForEachGroup(const Position& p, int64_t row, int64_t k,
                                   const Visit& visit) const {
    for (int64_t group = p.first / group_width; group * group_width < p.last; ++group) {
      const int64_t first = group * group_width;
      const int64_t end = first + group_width;
      visit(row * count * channels + (group * count + k) * group_width - first,
            first > p.first ? first : p.first, end < p.last ? end : p.last);
    }
  }
};

struct SequenceConv1dBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A batch of sequences: [T, D].");
  InputSlot filter = Input("Filter", "[K, D / groups, M].");
  int stride = Attr("stride", 1, "The rows of X from one window to the next.");
  int dilation = Attr("dilation", 1, "The rows of X from one tap of a window to the next.");
  int groups =
      Attr("groups", 1, "X and Out are cut into so many parts, which are convolved apart.");
  std::vector<int64_t> paddings =
      Attr("paddings", std::vector<int64_t>{0, 0},
           "The rows of zeros before and after each sequence. Each is at most (K - 1) × dilation.");

  // The rows from a window's first to its last.
  int64_t Reach(Context& ctx) const {
    return Dims{std::max<int64_t>(ctx.DimsOf(filter)[0] - 1, 0), dilation}.Product();
  }
  bool IsDepthwise(Context& ctx) const {
    return groups == ctx.DimsOf(x)[1] && groups == ctx.DimsOf(filter)[2];
  }

  void CheckInputs(Context& ctx) const {
    LODFLOW_CHECK(stride > 0 && dilation > 0 && groups > 0,
                  "stride, dilation and groups are {}, {} and {}, but must be positive", stride,
                  dilation, groups);
    ctx.ExpectShape(filter, ctx.TypeOf(x), {kUnknown, kUnknown, kUnknown});
    const Dims& dims = ctx.DimsOf(filter);
    LODFLOW_CHECK(dims.Product() != 0, "{} is empty", ctx.Name(filter));
    LODFLOW_CHECK(dims[2] < 0 || dims[2] % groups == 0, "{} filters do not make {} equal groups",
                  dims[2], groups);
    ctx.ExpectShape(x, ctx.TypeOf(x), {kUnknown, Dims{dims[1], groups}.Product()});
    const auto fits = [&](int64_t rows) {
      return rows >= 0 && (dims[0] < 0 || rows <= Reach(ctx));
    };
    LODFLOW_CHECK(paddings.size() == 2 && std::ranges::all_of(paddings, fits),
                  "paddings is [{}], but must be two numbers from 0 to {}", Join(paddings),
                  Reach(ctx));
  }

  LoD OutLoD(Context& ctx) const {
    const LoD& lod = ctx.LoDOf(x);
    const int64_t growth = paddings[0] + paddings[1] - Reach(ctx);
    if (stride == 1 && growth == 0) return lod;
    const Sequences sequences = SequencesOf(lod);
    LoDBuilder lengths = WithoutLastLengths(lod);
    for (int64_t i = 0; i < sequences.count; ++i) {
      const int64_t starts = sequences.Length(i) > 0 ? sequences.Length(i) + growth : 0;
      lengths.AddLength(lod.NumLevels() - 1, starts > 0 ? (starts - 1) / stride + 1 : 0);
    }
    return lengths.Build();
  }

  Dims OutDims(Context& ctx, const LoD& lod) const {
    return {ctx.AtRunTime(lod.NumRows()), ctx.DimsOf(filter)[2]};
  }

  Taps TapsOf(Context& ctx, const LoD& out_lod) const {
    const int64_t channels = ctx.DimsOf(x)[1];
    return {ctx.DimsOf(filter)[0],
            stride,
            dilation,
            paddings[0],
            channels,
            IsDepthwise(ctx) ? channels : channels / groups,
            SequencesOn(ctx.device(), ctx.LoDOf(x)),
            SequencesOn(ctx.device(), out_lod)};
  }

  // im2col · Filter, for all groups, without its pointers.
  template <class T>
  Product GemmOf(Context& ctx, int64_t rows) const {
    const Dims& dims = ctx.DimsOf(filter);
    const int64_t depth = dims[0] * dims[1], width = dims[2] / groups;
    Product gemm = {kTypeOf<T>, rows, width, depth};
    gemm.a_pitch = depth * groups;
    gemm.b_pitch = gemm.c_pitch = dims[2];
    if (groups > 1) gemm.batch = {groups, depth, width, width};
    return gemm;
  }

  template <class T>
  T* Im2Col(Context& ctx, const Taps& taps, const LoD& out_lod) const {
    const T* in = ctx.Read<T>(x);
    T* im2col = ctx.Scratch<T>(Dims{out_lod.NumRows(), taps.count, taps.channels}.Product());
    ForEachPosition(
        ctx.device(), out_lod, taps.channels, taps.count, LODFLOW_LAMBDA(const Position& p) {
          for (int64_t k = 0; k < taps.count; ++k) {
            const int64_t row = taps.Source(p, k);
            taps.ForEachGroup(p, p.row, k, [&](int64_t offset, int64_t begin, int64_t end) {
              for (int64_t j = begin; j < end; ++j)
                im2col[offset + j] = row >= 0 ? in[row * taps.channels + j] : T(0);
            });
          }
        });
    return im2col;
  }
};

struct SequenceConv1d : SequenceConv1dBase {
  using SequenceConv1dBase::SequenceConv1dBase;
  OutputSlot out =
      Output("Out", "[T', M]: a row for each window that fits. An empty sequence stays empty.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx);
    const LoD lod = OutLoD(ctx);
    ctx.SetShape(out, ctx.TypeOf(x), OutDims(ctx, lod));
    ctx.SetLoD(out, lod);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const LoD& lod = ctx.Output<LoDTensor>(out)->lod();
    const Taps taps = TapsOf(ctx, lod);
    const T* in = ctx.Read<T>(x);
    const T* weights = ctx.Read<T>(filter);
    T* result = ctx.Write<T>(out);
    if (!IsDepthwise(ctx)) {
      Product gemm = GemmOf<T>(ctx, lod.NumRows());
      gemm.a = Im2Col<T>(ctx, taps, lod);
      gemm.b = weights;
      gemm.c = result;
      gemm.weights = &ctx.Input<Tensor>(filter).buffer();
      return ctx.device().Multiply(gemm);
    }
    ForEachPosition(
        ctx.device(), lod, taps.channels, taps.count, LODFLOW_LAMBDA(const Position& p) {
          T* __restrict__ to = result + p.row * taps.channels;
          for (int64_t j = p.first; j < p.last; ++j) to[j] = 0;
          for (int64_t k = 0; k < taps.count; ++k) {
            const int64_t row = taps.Source(p, k);
            if (row < 0) continue;
            for (int64_t j = p.first; j < p.last; ++j)
              to[j] += in[row * taps.channels + j] * weights[k * taps.channels + j];
          }
        });
  }
};

struct SequenceConv1dGrad : SequenceConv1dBase {
  using SequenceConv1dBase::SequenceConv1dBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dfilter = Output("Filter@GRAD", "The gradient of Filter.", kOptional);

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx);
    ctx.ExpectShape(dout, ctx.TypeOf(x), OutDims(ctx, OutLoD(ctx)));
    ctx.ShareShape(x, dx);
    ctx.ShareShape(filter, dfilter);
  }

  template <class T>
  void FilterGradient(Context& ctx, const Taps& taps, const LoD& lod) const {
    const T* dy = ctx.Read<T>(dout);
    T* im2col = Im2Col<T>(ctx, taps, lod);
    if (IsDepthwise(ctx)) {
      ForEachPosition(
          ctx.device(), lod, taps.channels, taps.count, LODFLOW_LAMBDA(const Position& p) {
            for (int64_t k = 0; k < taps.count; ++k) {
              T* terms = im2col + (p.row * taps.count + k) * taps.channels;
              for (int64_t j = p.first; j < p.last; ++j) terms[j] *= dy[p.row * taps.channels + j];
            }
          });
      return ctx.device().SumAxis(kTypeOf<T>, im2col,
                                  {1, lod.NumRows(), taps.count * taps.channels}, 1,
                                  ctx.Write<T>(dfilter));
    }
    Product gemm = GemmOf<T>(ctx, lod.NumRows());
    std::swap(gemm.m, gemm.k);
    gemm.a = im2col;
    gemm.transpose_a = true;
    gemm.b = dy;
    gemm.c = ctx.Write<T>(dfilter);
    ctx.device().Multiply(gemm);
  }

  // dOut · Filterᵀ
  template <class T>
  const T* Im2ColGradient(Context& ctx, int64_t rows) const {
    Product gemm = GemmOf<T>(ctx, rows);
    T* gradient = ctx.Scratch<T>(rows * gemm.a_pitch);
    std::swap(gemm.n, gemm.k);
    std::swap(gemm.a_pitch, gemm.c_pitch);
    std::swap(gemm.batch.a, gemm.batch.c);
    gemm.a = ctx.Read<T>(dout);
    gemm.b = ctx.Read<T>(filter);
    gemm.transpose_b = true;
    gemm.c = gradient;
    gemm.weights = &ctx.Input<Tensor>(filter).buffer();
    ctx.device().Multiply(gemm);
    return gradient;
  }

  // Each row of X collects its own sum, so the order is fixed.
  template <class T>
  void Compute(Context& ctx) const {
    const LoD lod = OutLoD(ctx);
    const Taps taps = TapsOf(ctx, lod);
    if (ctx.Wants(dfilter)) FilterGradient<T>(ctx, taps, lod);
    if (!ctx.Wants(dx)) return;
    const bool depthwise = IsDepthwise(ctx);
    const T* from = depthwise ? ctx.Read<T>(dout) : Im2ColGradient<T>(ctx, lod.NumRows());
    const T* weights = ctx.Read<T>(filter);
    T* result = ctx.Write<T>(dx);
    ForEachPosition(
        ctx.device(), ctx.LoDOf(x), taps.channels, taps.count, LODFLOW_LAMBDA(const Position& p) {
          T* __restrict__ to = result + p.row * taps.channels;
          for (int64_t j = p.first; j < p.last; ++j) to[j] = 0;
          for (int64_t k = 0; k < taps.count; ++k) {
            const int64_t row = taps.Reader(p, k);
            if (row >= 0 && depthwise) {
              for (int64_t j = p.first; j < p.last; ++j)
                to[j] += from[row * taps.channels + j] * weights[k * taps.channels + j];
            } else if (row >= 0) {
              taps.ForEachGroup(p, row, k, [&](int64_t offset, int64_t begin, int64_t end) {
                for (int64_t j = begin; j < end; ++j) to[j] += from[offset + j];
              });
            }
          }
        });
  }
};

LODFLOW_DIFFERENTIABLE(sequence_conv1d, SequenceConv1d, SequenceConv1dGrad,
                       "A convolution along each last-level sequence: Out[t] = Σ_k X[t × stride + "
                       "k × dilation - paddings[0]] · Filter[k].");

}  // namespace
}  // namespace lodflow
