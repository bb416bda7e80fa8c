// Sends each item of a batch to one of two branches, and joins the results, as Fluid's IfElse does.
// Each operator is the other's gradient.
//
//   [[1], [2, 3], [4]] with the mask [1, 0, 1]   <->   [[1], [4]] and [[2, 3]]
#include <algorithm>
#include <array>

#include "framework/analysis/inference.h"
#include "framework/registry.h"
#include "operators/common/row_copies.h"
#include "operators/sequence/layout.h"

namespace lodflow {
namespace {

struct BranchOperator : Operator {
  BranchOperator(const OpDesc* desc, std::string_view x_doc, unsigned flags)
      : Operator(desc), x(Input("X", x_doc, flags)) {}
  InputSlot x;
  InputSlot mask = Input("Mask", "A bool for each item.", kHostValue);
  int level = Attr("level", 0, "The items are the elements of this LoD level, or else the rows.");

  // 1 for each item of the true branch, and 0 for the others.
  PooledVector<int64_t> Sides(Context& ctx) const {
    ctx.ExpectType(mask, DataType::kBool);
    ExpectColumn(ctx, mask);
    LODFLOW_CHECK(level == 0 || (level > 0 && level < ctx.LoDOf(x).NumLevels()),
                  "{} has no LoD level {}", ctx.Name(x), level);
    return ctx.building() ? PooledVector<int64_t>() : ctx.HostValues(mask);
  }

  // The LoD levels that an item of X keeps.
  int ItemLevels(Context& ctx) const {
    return std::max(0, ctx.Input<LoDTensor>(x).NumLevels() - level);
  }

  void ExpectItemsOfX(Context& ctx) const {
    if (ctx.building()) return;
    const auto& whole = ctx.Input<LoDTensor>(x);
    const int64_t items = level == 0 ? whole.NumItems() : whole.NumElements(level);
    LODFLOW_CHECK(items == ctx.DimsOf(mask)[0], "{} has {} values, but {} has {} items",
                  ctx.Name(mask), ctx.DimsOf(mask)[0], ctx.Name(x), items);
  }
};

struct SplitLoDTensor : BranchOperator {
  explicit SplitLoDTensor(const OpDesc* desc) : BranchOperator(desc, "The batch.", 0) {}
  OutputSlot out_true =
      Output("OutTrue", "The items marked true, without the levels above them.", kOptional);
  OutputSlot out_false = Output("OutFalse", "The other items.", kOptional);
  std::array<OutputSlot, 2> branches = {out_false, out_true};

  Independence Independent(Context& /*ctx*/) const override { return SequenceWise({x, mask}); }

  void InferShape(Context& ctx) const override {
    const PooledVector<int64_t> sides = Sides(ctx);
    ExpectItemsOfX(ctx);
    const auto& whole = ctx.Input<LoDTensor>(x);
    for (const int side : {0, 1}) {
      LoDBuilder lod(ItemLevels(ctx));
      int64_t rows = 0;
      for (int64_t i = 0; i < std::ssize(sides); ++i) {
        if (sides[i] == side) rows += lod.AddElements(whole.lod(), level, {i, i + 1}).size();
      }
      ctx.SetShape(branches[side], whole.dtype(), whole.dims().With(0, ctx.AtRunTime(rows)));
      ctx.SetLoD(branches[side], lod.Build());
    }
  }

  void Compute(Context& ctx) const {
    const PooledVector<int64_t> sides = Sides(ctx);
    const auto& whole = ctx.Input<LoDTensor>(x);
    const std::array<std::byte*, 2> to = {ctx.WriteBytes(out_false), ctx.WriteBytes(out_true)};
    std::array<int64_t, 2> next = {};
    RowCopies copies(whole.row_bytes());
    for (int64_t i = 0; i < std::ssize(sides); ++i) {
      const Range rows = whole.lod().Rows(level, {i, i + 1});
      if (to[sides[i]] != nullptr) copies.Add(to[sides[i]], next[sides[i]], whole.raw_data(), rows);
      next[sides[i]] += rows.size();
    }
    copies.Run(ctx.device());
  }
};

struct MergeLoDTensor : BranchOperator {
  explicit MergeLoDTensor(const OpDesc* desc)
      : BranchOperator(desc, "Gives the LoD levels above the items.", kShapeOnly) {}
  InputSlot in_true =
      Input("InTrue", "The items marked true. If there are none, it is not read.", kMayBeUnset);
  InputSlot in_false = Input("InFalse", "The other items, likewise.", kMayBeUnset);
  OutputSlot out = Output("Out", "All items, in the order of Mask.");
  std::array<InputSlot, 2> branches = {in_false, in_true};
  std::array<bool, 2> is_gradient = {IsGradient(in_false), IsGradient(in_true)};

  bool IsGradient(InputSlot branch) const {
    if (branch.size == 0) return false;
    const std::string& name = arguments()[branch.first].name;
    return name.empty() || ForwardName(name);
  }

  // The type, width and LoD depth of a branch, for when none has any items.
  LoDTensor Prototype(Context& ctx) const {
    LoDTensor like;
    for (const InputSlot branch : branches) {
      if (ctx.Has(branch)) like = EitherOf(like, ctx.Input<LoDTensor>(branch));
    }
    if (like.dims().rank() > 0) return like;
    const VarDesc* declared = ctx.Declaration(out);
    if (declared == nullptr || declared->dims.rank() == 0) return LikeItemsOfX(ctx);
    return {LoD::Empty(std::max(0, declared->lod_level - level)),
            Tensor(declared->dtype, declared->dims.With(0, 0))};
  }

  LoDTensor LikeItemsOfX(Context& ctx) const {
    return {LoD::Empty(ItemLevels(ctx)), Tensor(ctx.TypeOf(x), ctx.DimsOf(x).With(0, 0))};
  }

  // Checks the branches that have items, and returns what they are like. An unset gradient stands
  // for zeros in the shape of X's items.
  LoDTensor CheckBranches(Context& ctx, const PooledVector<int64_t>& sides) const {
    LoDTensor like;
    for (const int side : {0, 1}) {
      const InputSlot slot = branches[side];
      const int64_t items = std::ranges::count(sides, side);
      if (items == 0) continue;
      LODFLOW_CHECK(ctx.Has(slot) || is_gradient[side],
                    "{} is not set, but {} takes {} items of it", ctx.Name(slot), ctx.Name(mask),
                    items);
      if (!ctx.Has(slot)) ExpectItemsOfX(ctx);
      const LoDTensor branch = ctx.Has(slot) ? ctx.Input<LoDTensor>(slot) : LikeItemsOfX(ctx);
      LODFLOW_CHECK(!ctx.Has(slot) || branch.NumItems() == items,
                    "{} has {} items, but {} takes {}", ctx.Name(slot), branch.NumItems(),
                    ctx.Name(mask), items);
      LODFLOW_CHECK(like.dims().rank() == 0 ||
                        (like.dtype() == branch.dtype() && like.NumLevels() == branch.NumLevels() &&
                         like.dims().With(0, 0) == branch.dims().With(0, 0)),
                    "the branches differ: {} and {}", Describe(branch), Describe(like));
      like = branch;
    }
    return like;
  }

  // Calls `visit(source, its level, item, whether it has values)` for each item of Out.
  template <class Visit>
  void ForEachItem(Context& ctx, const PooledVector<int64_t>& sides, const Visit& visit) const {
    std::array<int64_t, 2> next = {};
    for (int64_t i = 0; i < std::ssize(sides); ++i) {
      const int64_t item = next[sides[i]]++;
      if (ctx.Has(branches[sides[i]])) {
        visit(ctx.Input<LoDTensor>(branches[sides[i]]), 0, Range{item, item + 1}, true);
      } else {
        visit(ctx.Input<LoDTensor>(x), level, Range{i, i + 1}, false);
      }
    }
  }

  Independence Independent(Context& /*ctx*/) const override {
    return SequenceWise({x, mask, in_true, in_false});
  }

  void InferShape(Context& ctx) const override {
    const PooledVector<int64_t> sides = Sides(ctx);
    if (level > 0) ExpectItemsOfX(ctx);
    const LoDTensor like = sides.empty() ? Prototype(ctx) : CheckBranches(ctx, sides);
    LoDBuilder lod(level > 0 ? ctx.LoDOf(x).Upper(level) : LoD(), like.NumLevels());
    int64_t rows = 0;
    ForEachItem(ctx, sides, [&](const LoDTensor& source, int from_level, Range item, bool) {
      rows += lod.AddElements(source.lod(), from_level, item).size();
    });
    Dims dims = like.dims().With(0, ctx.AtRunTime(rows));
    for (int axis = 1; !ctx.building() && axis < dims.rank(); ++axis) {
      dims[axis] = std::max<int64_t>(dims[axis], 0);
    }
    ctx.SetShape(out, like.dtype(), dims);
    ctx.SetLoD(out, lod.Build());
  }

  void Compute(Context& ctx) const {
    std::byte* to = ctx.WriteBytes(out);
    RowCopies copies(ctx.Output<Tensor>(out)->row_bytes());
    ForEachItem(
        ctx, Sides(ctx), [&](const LoDTensor& source, int from_level, Range item, bool set) {
          copies.Append(to, set ? source.raw_data() : nullptr, source.lod().Rows(from_level, item));
        });
    copies.Run(ctx.device());
  }
};

void SplitGradient(GradientMaker& g) {
  const auto gradient = [&](std::string_view slot) {
    return g.Output(slot).empty() ? Names{std::string(kEmptyName)} : g.OutputGradient(slot);
  };
  g.Add({"merge_lod_tensor",
         {{"X", g.Input("X")},
          {"Mask", g.Input("Mask")},
          {"InTrue", gradient("OutTrue")},
          {"InFalse", gradient("OutFalse")}},
         {{"Out", g.InputGradient("X")}},
         g.attrs()});
}

void MergeGradient(GradientMaker& g) {
  g.Add({"split_lod_tensor",
         {{"X", g.OutputGradient("Out")}, {"Mask", g.Input("Mask")}},
         {{"OutTrue", g.InputGradient("InTrue")}, {"OutFalse", g.InputGradient("InFalse")}},
         g.attrs()});
}

LODFLOW_OPERATOR(split_lod_tensor, SplitLoDTensor, SplitGradient,
                 "Divides the sequences, or rows, of a batch between two branches by a mask.");
LODFLOW_OPERATOR(merge_lod_tensor, MergeLoDTensor, MergeGradient,
                 "Joins the results of two branches: the inverse of split_lod_tensor.");
LODFLOW_OPERATOR(merge_lod_tensor_infer, MergeLoDTensor, MergeGradient,
                 "The name of merge_lod_tensor in some programs that were saved for inference.");

}  // namespace
}  // namespace lodflow
