//   sequence_expand      [[1, 2], [3]] by lengths [2, 1]   gives   [[1, 2], [1, 2], [3]]
//   sequence_expand_as   [1, 2] as lengths [2, 1]          gives   [[1, 1], [2]]
#include "framework/registry.h"
#include "operators/sequence/positions.h"
#include "platform/expression.h"

namespace lodflow {
namespace {

// Out is a row of blocks. Block i holds the copies of item i of X, which is a sequence or a row.
struct Sources {
  const int64_t* offsets;  // Null if the items are rows.

  LODFLOW_DEVICE int64_t Length(int64_t i) const {
    return offsets == nullptr ? 1 : offsets[i + 1] - offsets[i];
  }
  LODFLOW_DEVICE int64_t RowFor(const Position& p) const {
    if (offsets == nullptr) return p.sequence;
    return offsets[p.sequence] + (p.row - p.begin) % Length(p.sequence);
  }
};

template <bool kAs>
struct ExpandBase : Operator {
  ExpandBase(const OpDesc* desc, unsigned flags)
      : Operator(desc),
        x(Input("X", kAs ? "A row for each sequence of Y." : "Sequences of one level, or rows.",
                flags)) {}
  InputSlot x;
  InputSlot y = Input("Y", "Its lengths are the numbers of copies.", kShapeOnly);
  int ref_level = kAs ? -1 : Attr("ref_level", -1, "The level of Y's LoD; -1 is the last.");

  bool CopiesSequences(Context& ctx) const {
    return !kAs && ctx.Input<LoDTensor>(x).NumLevels() > 0;
  }

  Sequences CopiesOf(Context& ctx) const {
    const LoD& lod = ctx.LoDOf(y);
    LODFLOW_CHECK(ref_level >= -1 && ref_level < lod.NumLevels(),
                  "ref_level is {}, but {} has {} LoD level(s)", ref_level, ctx.Name(y),
                  lod.NumLevels());
    const int level = ref_level < 0 ? lod.NumLevels() - 1 : ref_level;
    return {lod[level].data(), lod.NumElements(level)};
  }

  LoD Blocks(Context& ctx) const {
    if (!CopiesSequences(ctx) && ref_level < 0) return ctx.LoDOf(y);
    const Sequences copies = CopiesOf(ctx);
    const LoD& items = ctx.Input<LoDTensor>(x).lod();
    LoDBuilder blocks(1);
    for (int64_t i = 0; i < copies.count; ++i) {
      blocks.AddLength(0, copies.Length(i) * items.Rows(0, {i, i + 1}).size());
    }
    return blocks.Build();
  }

  Dims OutDims(Context& ctx) const {
    const auto& in = ctx.Input<LoDTensor>(x);
    const int64_t counts = CopiesOf(ctx).count;
    LODFLOW_CHECK(kAs || in.NumLevels() <= 1, "{} has {} LoD levels, but may have only one",
                  ctx.Name(x), in.NumLevels());
    if (ctx.building()) return in.dims().With(0, kUnknown);
    const int64_t items = CopiesSequences(ctx) ? in.NumElements() : in.dims()[0];
    LODFLOW_CHECK(items == counts, "{} has {} {}, but {} has {} sequences", ctx.Name(x), items,
                  CopiesSequences(ctx) ? "sequences" : "rows", ctx.Name(y), counts);
    return in.dims().With(0, Blocks(ctx).NumRows());
  }

  Sources SourcesOf(Context& ctx) const {
    return {CopiesSequences(ctx) ? ctx.LoDOf(x).OffsetsOn(ctx.device(), 0) : nullptr};
  }
};

template <bool kAs>
struct Expand : ExpandBase<kAs> {
  explicit Expand(const OpDesc* desc) : ExpandBase<kAs>(desc, 0) {}
  using ExpandBase<kAs>::x;
  OutputSlot out = this->Output(
      "Out", kAs ? "The copies, with Y's LoD."
                 : "The copies. Each copy of a sequence is a sequence; rows get no LoD.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x, this->y}); }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(x), this->OutDims(ctx));
    if (kAs) ctx.ShareLoD(this->y, out);
    if (!this->CopiesSequences(ctx)) return;
    const Sequences copies = this->CopiesOf(ctx);
    const Sequences items = SequencesOf(ctx.LoDOf(x));
    LoDBuilder lod(1);
    for (int64_t i = 0; i < copies.count; ++i) {
      for (int64_t copy = 0; copy < copies.Length(i); ++copy) lod.AddLength(0, items.Length(i));
    }
    ctx.SetLoD(out, lod.Build());
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Sources sources = this->SourcesOf(ctx);
    const int64_t width = RowWidth(ctx, x);
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEachPosition(
        ctx.device(), this->Blocks(ctx), width, 1, LODFLOW_LAMBDA(const Position& p) {
          const T* from = in + sources.RowFor(p) * width;
          for (int64_t j = p.first; j < p.last; ++j) result[p.row * width + j] = from[j];
        });
  }
};

constexpr int64_t kGroup = 64;

// Blocks with one copy for each group of copies in `blocks`, and at least one.
LoD Grouped(const LoD& blocks, const LoD& items) {
  const Sequences before = SequencesOf(blocks);
  LoDBuilder groups(1);
  for (int64_t i = 0; i < before.count; ++i) {
    const int64_t length = items.Rows(0, {i, i + 1}).size();
    const int64_t rows = before.Length(i);
    groups.AddLength(0, rows == 0 ? length : ((rows / length - 1) / kGroup + 1) * length);
  }
  return groups.Build();
}

template <class T>
void SumGroups(DeviceContext& device, Sources items, int64_t width, const LoD& blocks,
               const T* copies, const LoD& groups, T* sums) {
  const int64_t* offsets = SequencesOn(device, blocks).offsets;
  const int64_t cost = 1 + blocks.NumRows() / (groups.NumRows() + 1);
  ForEachPosition(
      device, groups, width, cost, LODFLOW_LAMBDA(const Position& p) {
        const int64_t length = items.Length(p.sequence);
        const int64_t step = (p.row - p.begin) % length;
        const int64_t first = offsets[p.sequence] + (p.row - p.begin - step) * kGroup;
        const int64_t end = Min(offsets[p.sequence + 1], first + kGroup * length);
        T* __restrict__ to = sums + p.row * width;
        for (int64_t j = p.first; j < p.last; ++j) to[j] = 0;
        for (int64_t row = first + step; row < end; row += length) {
          for (int64_t j = p.first; j < p.last; ++j) to[j] += copies[row * width + j];
        }
      });
}

template <bool kAs>
struct ExpandGrad : ExpandBase<kAs> {
  explicit ExpandGrad(const OpDesc* desc) : ExpandBase<kAs>(desc, kShapeOnly) {}
  using ExpandBase<kAs>::x;
  InputSlot dout = this->Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = this->Output("X@GRAD", "For each row, the sum over its copies.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), this->OutDims(ctx));
    ctx.ShareShape(x, dx);
  }

  // Each pass adds up the copies in groups, until one is left. So no worker walks a long block.
  template <class T>
  void Compute(Context& ctx) const {
    const Sources items = this->SourcesOf(ctx);
    const LoD lengths = this->CopiesSequences(ctx) ? ctx.LoDOf(x) : LoD();
    const int64_t width = RowWidth(ctx, x);
    const T* copies = ctx.Read<T>(dout);
    LoD blocks = this->Blocks(ctx);
    for (bool last = false; !last;) {
      const LoD groups = Grouped(blocks, lengths);
      last = groups.NumRows() == ctx.DimsOf(x)[0];
      T* sums = last ? ctx.Write<T>(dx) : ctx.Scratch<T>(groups.NumRows() * width);
      SumGroups(ctx.device(), items, width, blocks, copies, groups, sums);
      blocks = groups;
      copies = sums;
    }
  }
};

LODFLOW_OPERATOR(sequence_expand, Expand<false>, PlainGradient,
                 "Repeats sequence i of X, or row i if X has no LoD, as many times as element i of "
                 "a level of Y is long.");
LODFLOW_KERNELS(sequence_expand, Expand<false>, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(sequence_expand, ExpandGrad<false>, float, double);

LODFLOW_OPERATOR(sequence_expand_as, Expand<true>, PlainGradient,
                 "Fills each last-level sequence of Y with one row of X.");
LODFLOW_KERNELS(sequence_expand_as, Expand<true>, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(sequence_expand_as, ExpandGrad<true>, float, double);

}  // namespace
}  // namespace lodflow
