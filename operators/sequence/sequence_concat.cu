//   [[1], [2, 3]]  and  [[4, 5, 6], [7]]   give   [[1, 4, 5, 6], [2, 3, 7]]
#include "framework/registry.h"
#include "operators/common/joining.h"
#include "platform/grouped_launch.h"

#ifdef __CUDACC__
#include "operators/sequence/cuda/interleave.h"
#endif

namespace lodflow {
namespace {

struct SequenceConcatBase : Operator {
  SequenceConcatBase(const OpDesc* desc, unsigned flags)
      : Operator(desc),
        x(Input("X", "Batches with equally many sequences, levels and columns.", kList | flags)) {}
  InputSlot x;

  Dims OutDims(Context& ctx) const {
    const LoD& first = ctx.LoDOf(x[0]);
    Dims dims = ctx.DimsOf(x[0]).With(0, 0);
    for (int k = 0; k < x.size; ++k) {
      const LoD& lod = ctx.LoDOf(x[k]);
      LODFLOW_CHECK(lod.NumLevels() == first.NumLevels(), "{} has {} LoD levels, but {} has {}",
                    ctx.Name(x[k]), lod.NumLevels(), ctx.Name(x[0]), first.NumLevels());
      LODFLOW_CHECK(lod.NumElements() == first.NumElements(), "{} has {} sequences, but {} has {}",
                    ctx.Name(x[k]), lod.NumElements(), ctx.Name(x[0]), first.NumElements());
      ctx.ExpectType(x[k], ctx.TypeOf(x[0]));
      dims = JoinedDims(dims, ctx.DimsOf(x[k]), 0);
    }
    return dims;
  }

  // Copies each sequence of each input to its place in `joined`, or back. A null part is left out.
  void Exchange(Context& ctx, std::span<std::byte* const> parts, std::byte* joined,
                int64_t row_bytes, bool inwards) const {
    PooledVector<LoD> tops;
    PooledVector<std::span<const int64_t>> offsets;
    for (int k = 0; k < x.size; ++k) {
      const LoD& lod = ctx.LoDOf(x[k]);
      offsets.push_back(tops.emplace_back(lod.NumLevels() == 1 ? lod : lod.SliceLevels(0, 1))[0]);
    }
#ifdef __CUDACC__
    if (Interleave(ctx.device(), offsets, parts, joined, row_bytes, inwards)) return;
#endif
    // A GPU gets the copies in growing chunks, so that it works while the host lists the rest.
    const int64_t count = tops[0].NumElements();
    PooledVector<CopyRange> copies;
    const auto copy = [&](int64_t first, int64_t end) {
      copies.clear();
      copies.reserve((end - first) * x.size);
      for (int64_t i = first; i < end; ++i) {
        for (int k = 0; k < x.size; ++k) {
          const int64_t bytes = (offsets[k][i + 1] - offsets[k][i]) * row_bytes;
          std::byte* place = std::exchange(joined, joined + bytes);
          if (parts[k] == nullptr || bytes == 0) continue;
          std::byte* part = parts[k] + offsets[k][i] * row_bytes;
          copies.push_back({inwards ? place : part, inwards ? part : place, bytes});
        }
      }
      ctx.device().CopyRanges(copies);
    };
    GroupedLaunch(ctx.device(), [&] {
      for (int64_t first = 0, chunk = ctx.place().is_host() ? count : 384; first < count;
           first += chunk, chunk += chunk / 4) {
        copy(first, std::min(count, first + chunk));
      }
    });
  }
};

struct SequenceConcat : SequenceConcatBase {
  explicit SequenceConcat(const OpDesc* desc) : SequenceConcatBase(desc, 0) {}
  OutputSlot out = Output("Out", "Its sequence i is sequence i of each input, one after another.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(x[0]), OutDims(ctx));
    const auto inputs = ctx.MultiInput<LoDTensor>(x);
    const int levels = ctx.LoDOf(x[0]).NumLevels();
    const int64_t count = ctx.LoDOf(x[0]).NumElements();
    LoD::Levels top(1);
    top[0].assign(ctx.LoDOf(x[0])[0].begin(), ctx.LoDOf(x[0])[0].end());
    for (int k = 1; k < x.size; ++k) {
      std::ranges::transform(top[0], ctx.LoDOf(x[k])[0], top[0].begin(), std::plus<>());
    }
    LoD lod(std::move(top));
    if (levels > 1) {
      LoDBuilder builder(lod, levels - 1);
      for (int64_t i = 0; i < count; ++i) {
        for (const LoDTensor* input : inputs) {
          builder.AddElements(input->lod(), 1, {input->lod()[0][i], input->lod()[0][i + 1]});
        }
      }
      lod = builder.Build();
    }
    ctx.SetLoD(out, lod);
  }

  template <class>
  void Compute(Context& ctx) const {
    PooledVector<std::byte*> parts(x.size);
    for (int k = 0; k < x.size; ++k) parts[k] = const_cast<std::byte*>(ctx.ReadBytes(x[k]));
    Exchange(ctx, parts, ctx.WriteBytes(out), ctx.Output<Tensor>(out)->row_bytes(), true);
  }
};

struct SequenceConcatGrad : SequenceConcatBase {
  explicit SequenceConcatGrad(const OpDesc* desc) : SequenceConcatBase(desc, kShapeOnly) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradients of X.", kList | kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x[0]), OutDims(ctx));
    ctx.ShareShapes(x, dx);
  }

  template <class>
  void Compute(Context& ctx) const {
    PooledVector<std::byte*> parts(x.size);
    for (int k = 0; k < dx.size; ++k) parts[k] = ctx.WriteBytes(dx[k]);
    Exchange(ctx, parts, const_cast<std::byte*>(ctx.ReadBytes(dout)),
             ctx.Input<Tensor>(dout).row_bytes(), false);
  }
};

LODFLOW_OPERATOR(sequence_concat, SequenceConcat, PlainGradient,
                 "Joins the top-level sequences of several batches, and keeps the levels below.");
LODFLOW_KERNELS(sequence_concat, SequenceConcat, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(sequence_concat, SequenceConcatGrad, LODFLOW_FLOAT_TYPES);

}  // namespace
}  // namespace lodflow
