//   [[1], [2, 3]]  and  [[4, 5, 6], [7]]   give   [[1, 4, 5, 6], [2, 3, 7]]
#include "framework/registry.h"
#include "operators/joining.h"
#include "operators/row_copies.h"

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

  // Calls `visit(input, its rows, the first of those rows in Out)`, in the order of Out.
  template <class Visit>
  void ForEachPiece(Context& ctx, const Visit& visit) const {
    const auto inputs = ctx.MultiInput<LoDTensor>(x);
    int64_t joined_row = 0;
    for (int64_t sequence = 0; sequence < inputs[0]->NumElements(); ++sequence) {
      for (int k = 0; k < x.size; ++k) {
        const Range rows = inputs[k]->lod().Rows(0, {sequence, sequence + 1});
        visit(k, rows, std::exchange(joined_row, joined_row + rows.size()));
      }
    }
  }
};

struct SequenceConcat : SequenceConcatBase {
  explicit SequenceConcat(const OpDesc* desc) : SequenceConcatBase(desc, 0) {}
  OutputSlot out = Output("Out", "Its sequence i is sequence i of each input, one after another.");

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(x[0]), OutDims(ctx));
    const auto inputs = ctx.MultiInput<LoDTensor>(x);
    LoDBuilder lod(inputs[0]->NumLevels());
    for (int64_t sequence = 0; sequence < inputs[0]->NumElements(); ++sequence) {
      int64_t length = 0;
      for (const LoDTensor* input : inputs) {
        const Range inner = {input->lod()[0][sequence], input->lod()[0][sequence + 1]};
        lod.AddElements(input->lod(), 1, inner);
        length += inner.size();
      }
      lod.AddLength(0, length);
    }
    ctx.SetLoD(out, lod.Build());
  }

  void Compute(Context& ctx) const {
    std::byte* joined = ctx.WriteBytes(out);
    RowCopies copies(ctx.Output<Tensor>(out)->row_bytes());
    ForEachPiece(ctx, [&](int k, Range rows, int64_t joined_row) {
      copies.Add(joined, joined_row, ctx.ReadBytes(x[k]), rows);
    });
    copies.Run(ctx.device());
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

  void Compute(Context& ctx) const {
    for (int k = 0; k < dx.size; ++k) ctx.WriteBytes(dx[k]);
    RowCopies copies(ctx.Input<Tensor>(dout).row_bytes());
    ForEachPiece(ctx, [&](int k, Range rows, int64_t joined_row) {
      if (!ctx.Wants(dx[k])) return;
      copies.Add(ctx.WriteBytes(dx[k]), rows.begin, ctx.ReadBytes(dout),
                 {joined_row, joined_row + rows.size()});
    });
    copies.Run(ctx.device());
  }
};

LODFLOW_OPERATOR(sequence_concat, SequenceConcat, PlainGradient,
                 "Joins the top-level sequences of several batches, and keeps the levels below.");
LODFLOW_OPERATOR(sequence_concat_grad, SequenceConcatGrad, NotDifferentiable,
                 "The gradient of sequence_concat.");

}  // namespace
}  // namespace lodflow
