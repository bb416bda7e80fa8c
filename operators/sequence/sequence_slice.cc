//   [[1, 2, 3], [4, 5]] with offsets [1, 0] and lengths [2, 1]   gives   [[2, 3], [4]]
#include "framework/registry.h"
#include "operators/common/row_copies.h"
#include "operators/sequence/layout.h"

namespace lodflow {
namespace {

struct SequenceSliceBase : Operator {
  SequenceSliceBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), x(Input("X", "A batch of N sequences.", flags)) {}
  InputSlot x;
  InputSlot offset = Input("Offset", "N integers: the first step to keep.", kHostValue);
  InputSlot length = Input("Length", "N integers: how many steps to keep.", kHostValue);

  // The rows of X that each sequence keeps.
  PooledVector<Range> Kept(Context& ctx) const {
    const Sequences sequences = SequencesOf(ctx.LoDOf(x));
    ExpectOneForEach(ctx, offset, ctx.AtRunTime(sequences.count));
    ExpectOneForEach(ctx, length, ctx.AtRunTime(sequences.count));
    if (ctx.building()) return {};
    const PooledVector<int64_t> offsets = ctx.HostValues(offset);
    const PooledVector<int64_t> lengths = ctx.HostValues(length);
    PooledVector<Range> kept(sequences.count);
    for (int64_t i = 0; i < sequences.count; ++i) {
      LODFLOW_CHECK(
          offsets[i] >= 0 && lengths[i] >= 0 && lengths[i] <= sequences.Length(i) - offsets[i],
          "the offset {} and length {} leave sequence {}, which has {} steps", offsets[i],
          lengths[i], i, sequences.Length(i));
      const int64_t first = sequences.First(i) + offsets[i];
      kept[i] = {first, first + lengths[i]};
    }
    return kept;
  }

  LoD OutLoD(Context& ctx) const {
    LoDBuilder lod = WithoutLastLengths(ctx.LoDOf(x));
    const int last = ctx.LoDOf(x).NumLevels() - 1;
    for (const Range rows : Kept(ctx)) lod.AddLength(last, rows.size());
    return lod.Build();
  }
};

struct SequenceSlice : SequenceSliceBase {
  explicit SequenceSlice(const OpDesc* desc) : SequenceSliceBase(desc, 0) {}
  OutputSlot out = Output("Out", "The slices, as N sequences.");

  Independence Independent(Context& /*ctx*/) const override {
    return SequenceWise({x, offset, length});
  }

  void InferShape(Context& ctx) const override {
    const LoD lod = OutLoD(ctx);
    ctx.SetShape(out, ctx.TypeOf(x), ctx.DimsOf(x).With(0, lod.NumRows()));
    ctx.SetLoD(out, lod);
  }

  void Compute(Context& ctx) const {
    std::byte* to = ctx.WriteBytes(out);
    RowCopies copies(ctx.Input<Tensor>(x).row_bytes());
    for (const Range rows : Kept(ctx)) copies.Append(to, ctx.ReadBytes(x), rows);
    copies.Run(ctx.device());
  }
};

struct SequenceSliceGrad : SequenceSliceBase {
  explicit SequenceSliceGrad(const OpDesc* desc) : SequenceSliceBase(desc, kShapeOnly) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X: zero outside the slices.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x),
                    ctx.DimsOf(x).With(0, ctx.AtRunTime(OutLoD(ctx).NumRows())));
    ctx.ShareShape(x, dx);
  }

  void Compute(Context& ctx) const {
    std::byte* to = ctx.WriteZeroBytes(dx);
    RowCopies copies(ctx.Input<Tensor>(x).row_bytes());
    int64_t next = 0;
    for (const Range rows : Kept(ctx)) {
      copies.Add(to, rows.begin, ctx.ReadBytes(dout), {next, next + rows.size()});
      next += rows.size();
    }
    copies.Run(ctx.device());
  }
};

LODFLOW_OPERATOR(sequence_slice, SequenceSlice, PlainGradient,
                 "Keeps a range of the steps of each last-level sequence.");
LODFLOW_GRADIENT(sequence_slice, SequenceSliceGrad);

}  // namespace
}  // namespace lodflow
