// Operators that cut the same memory into other sequences. None copies in the forward direction.
#include "framework/registry.h"
#include "operators/common/row_copies.h"
#include "operators/sequence/layout.h"

namespace lodflow {
namespace {

struct View : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The rows.");
  OutputSlot out = Output("Out", "A view of X.");

  void Run(Context& ctx) const override {
    InferShape(ctx);
    ctx.Share(ctx.Input<Tensor>(x), out);
  }
};

struct ViewGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.", kShapeOnly);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The same values, with X's shape and LoD.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectType(dout, ctx.TypeOf(x));
    LODFLOW_CHECK(MayEqual(ctx.DimsOf(dout).Product(), ctx.DimsOf(x).Product()),
                  "{} and {} differ in size", ctx.Name(dout), ctx.Name(x));
    ctx.ShareShape(x, dx);
  }

  void Run(Context& ctx) const override {
    InferShape(ctx);
    ctx.Share(ctx.Input<Tensor>(dout), dx);
  }
};

struct LoDReset : View {
  using View::View;
  InputSlot y = Input("Y", "Gives its LoD, or if it has none, its values as offsets.", kOptional);
  std::vector<int64_t> target =
      Attr("target_lod", std::vector<int64_t>(), "The offsets, if there is no Y.");
  bool append = Attr("append", false, "Whether offsets become a level below X's own.");

  LoD NewLoD(Context& ctx) const {
    if (ctx.Has(y) && (ctx.Input<LoDTensor>(y).NumLevels() > 0 || IsFloat(ctx.TypeOf(y)))) {
      return ctx.LoDOf(y);
    }
    LODFLOW_CHECK(ctx.Has(y) || !target.empty(), "it needs Y or target_lod");
    const LoD& own = ctx.Input<LoDTensor>(x).lod();
    const int kept = append ? own.NumLevels() : 0;
    if (ctx.building()) return LoD::Empty(kept + 1);
    LoD::Levels levels;
    for (int level = 0; level < kept; ++level) {
      levels.emplace_back(own[level].begin(), own[level].end());
    }
    levels.push_back(ctx.Has(y) ? ctx.HostValues(y)
                                : PooledVector<int64_t>(target.begin(), target.end()));
    return LoD(std::move(levels));
  }

  Independence Independent(Context& ctx) const override {
    return SequenceWise({x, y}).If(ctx.Has(y) && ctx.Input<LoDTensor>(y).NumLevels() > 0);
  }

  void InferShape(Context& ctx) const override {
    const LoD lod = NewLoD(ctx);
    if (!ctx.building()) ctx.Input<LoDTensor>(x).CheckFits(lod);
    ctx.ShareDim(x, out);
    ctx.SetLoD(out, lod);
  }
};
LODFLOW_OPERATOR(lod_reset, LoDReset, PlainGradient, "Gives the rows of a tensor another LoD.");
LODFLOW_GRADIENT(lod_reset, ViewGrad);

//   new_dim 2:   [[1, 2], [3, 4, 5, 6]]   gives   [[[1, 2]], [[3, 4], [5, 6]]]
struct SequenceReshape : View {
  using View::View;
  int new_dim = RequiredAttr<int>("new_dim", "The width of Out.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(new_dim > 0, "new_dim is {}, but must be positive", new_dim);
    const Sequences sequences = SequencesOf(ctx.LoDOf(x));
    const int64_t width = ctx.DimsOf(x).Around(0).inner;
    LoDBuilder builder = WithoutLastLengths(ctx.LoDOf(x));
    const int last = ctx.LoDOf(x).NumLevels() - 1;
    for (int64_t i = 0; i < sequences.count; ++i) {
      const int64_t values = sequences.Length(i) * width;
      LODFLOW_CHECK(values % new_dim == 0,
                    "sequence {} has {} values, which do not fill rows of {}", i, values, new_dim);
      builder.AddLength(last, values / new_dim);
    }
    const LoD lod = builder.Build();
    ctx.SetShape(out, ctx.TypeOf(x), {lod.NumRows(), new_dim});
    ctx.SetLoD(out, lod);
  }
};
LODFLOW_OPERATOR(sequence_reshape, SequenceReshape, PlainGradient,
                 "Cuts the values of each last-level sequence into rows of another width.");
LODFLOW_GRADIENT(sequence_reshape, ViewGrad);

//   levels [0, 1) of [[[1], [2, 3]], [[4]]]   give   [[1, 2, 3], [4]]
struct SliceLevels : View {
  using View::View;
  int begin = RequiredAttr<int>("begin", "The first level to keep.");
  int end = RequiredAttr<int>("end", "One past the last level to keep.");

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x}); }

  void InferShape(Context& ctx) const override {
    ctx.ShareDim(x, out);
    ctx.SetLoD(out, ctx.LoDOf(x).SliceLevels(begin, end));
  }
};
LODFLOW_OPERATOR(slice_levels, SliceLevels, PlainGradient,
                 "Keeps some levels of a LoD, over the same rows.");
LODFLOW_GRADIENT(slice_levels, ViewGrad);

//   elements [1, 3) of level 1 of [[[1], [2, 3]], [[4]]]   give   [[2, 3], [4]]
struct SliceInLevelBase : Operator {
  SliceInLevelBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), x(Input("X", "A batch of sequences.", flags)) {}
  InputSlot x;
  int level = Attr("level", 0, "The level to slice. Those above it are dropped.");
  int64_t begin = RequiredAttr<int64_t>("begin", "The first element to keep.");
  int64_t end = RequiredAttr<int64_t>("end", "One past the last element to keep.");

  LoD OutLoD(Context& ctx) const {
    LODFLOW_CHECK(0 <= begin && begin <= end, "[{}, {}) is not a range of elements", begin, end);
    const LoD& lod = ctx.LoDOf(x);
    return ctx.building() ? lod.SliceInLevel(level, 0, 0) : lod.SliceInLevel(level, begin, end);
  }
  Range KeptRows(Context& ctx) const { return ctx.LoDOf(x).Rows(level, {begin, end}); }
};

struct SliceInLevel : SliceInLevelBase {
  explicit SliceInLevel(const OpDesc* desc) : SliceInLevelBase(desc, 0) {}
  OutputSlot out = Output("Out", "A view of those elements, with the levels below them.");

  void InferShape(Context& ctx) const override {
    const LoD lod = OutLoD(ctx);
    ctx.SetShape(out, ctx.TypeOf(x), ctx.DimsOf(x).With(0, lod.NumRows()));
    ctx.SetLoD(out, lod);
  }

  void Run(Context& ctx) const override {
    InferShape(ctx);
    const Range rows = KeptRows(ctx);
    ctx.Share(ctx.Input<Tensor>(x).Slice(rows.begin, rows.end), out);
  }
};

struct SliceInLevelGrad : SliceInLevelBase {
  explicit SliceInLevelGrad(const OpDesc* desc) : SliceInLevelBase(desc, kShapeOnly) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X: zero outside the slice.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x),
                    ctx.DimsOf(x).With(0, ctx.AtRunTime(OutLoD(ctx).NumRows())));
    ctx.ShareShape(x, dx);
  }

  void Compute(Context& ctx) const {
    const Range rows = KeptRows(ctx);
    std::byte* to = ctx.WriteBytes(dx);
    RowCopies copies(ctx.Input<Tensor>(x).row_bytes());
    copies.Add(to, 0, nullptr, {0, rows.begin});
    copies.Add(to, rows.begin, ctx.ReadBytes(dout), {0, rows.size()});
    copies.Add(to, rows.end, nullptr, {rows.end, ctx.DimsOf(x)[0]});
    copies.Run(ctx.device());
  }
};
LODFLOW_OPERATOR(slice_in_level, SliceInLevel, PlainGradient,
                 "Keeps a range of the sequences of one level.");
LODFLOW_GRADIENT(slice_in_level, SliceInLevelGrad);

}  // namespace
}  // namespace lodflow
