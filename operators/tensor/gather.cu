// Operators that choose elements by the values of another tensor.
#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/common/indices.h"
#include "operators/common/kept_lod.h"
#include "operators/common/overrides.h"
#include "operators/common/paddle2.h"
#include "operators/common/paired_rows.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct Picks {
  // -1 for a bad index.
  LODFLOW_DEVICE int64_t operator[](int64_t i) const {
    const int64_t pick = indices[i];
    if (from_end && pick < 0 && pick >= -size) return pick + size;
    return faults.InRange(pick, size) ? pick : -1;
  }

  Indices indices;
  FaultReporter faults;
  int64_t count;
  int64_t size;  // Of the axis.
  bool from_end;
};

enum class GatherForm : uint8_t { kGather, kIndexSelect, kTake };

struct GatherBase : Operator {
  GatherBase(const OpDesc* desc, unsigned flags, GatherForm form)
      : Operator(desc), form(form), x(Input("X", "Any tensor.", flags)) {}
  GatherForm form;
  bool takes = form == GatherForm::kTake;
  InputSlot x;
  InputSlot index = Input("Index", takes ? "Integers, in any shape. Below 0 counts from the end."
                                         : "Integers, [count] or [count, 1].");
  Overridable<int64_t> axis{*this, form == GatherForm::kIndexSelect ? "dim" : "axis", 0,
                            "The axis that they index.", "Axis"};
  MaybeScalar scalar = takes ? MaybeScalar() : MaybeScalar(*this, "Index");

  Picks PicksOf(Context& ctx) const {
    return {Indices(ctx, index), ctx.Faults("index {0} is outside an axis of size {1}"),
            ctx.DimsOf(index).Product(), Entries(ctx).count, takes};
  }

  AxisSplit Entries(Context& ctx) const {
    return ctx.DimsOf(x).Around(ctx.DimsOf(x).Axis(axis.Get(ctx)));
  }

  Dims OutDims(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const Dims& picks = ctx.DimsOf(index);
    Indices::Check(ctx, index);
    if (takes) {
      if (!axis.IsKnown(ctx)) return UnknownDims(dims.rank() - 1 + picks.rank());
      const int at = dims.Axis(axis.Get(ctx));
      Dims taken(std::span(dims.begin(), at));
      for (const int64_t size : picks) taken.push_back(size);
      for (int i = at + 1; i < dims.rank(); ++i) taken.push_back(dims[i]);
      return taken;
    }
    LODFLOW_CHECK(picks.rank() == 1 || MayEqual(picks, {kUnknown, 1}),
                  "Index has the shape {}, but must be a vector or a column", picks);
    const bool drops_axis = scalar.AxesOf(picks).rank() == 0;
    if (!axis.IsKnown(ctx)) return UnknownDims(std::max(1, dims.rank() - (drops_axis ? 1 : 0)));
    const int at = dims.Axis(axis.Get(ctx));
    return drops_axis ? WithoutAxis(dims, at) : dims.With(at, picks[0]);
  }
};

struct Gather : GatherBase {
  explicit Gather(const OpDesc* desc, GatherForm form = GatherForm::kGather)
      : GatherBase(desc, 0, form), lod(desc) {}
  OutputSlot out =
      Output("Out", "The entries, with X's LoD unless axis 0 is indexed or Axis is given.");
  KeptLoD lod;

  bool PicksRows(Context& ctx) const { return ctx.DimsOf(x).Axis(axis.Get(ctx)) == 0; }

  std::vector<InputSlot> Copies() const override { return {x}; }
  Independence Independent(Context& ctx) const override {
    return axis.IsKnown(ctx) ? RowWise({PicksRows(ctx) ? index : x}) : Independence();
  }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(x), OutDims(ctx));
    if (!axis.overridden() && !PicksRows(ctx)) lod.Share(ctx, x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit entries = Entries(ctx);
    const Picks picks = PicksOf(ctx);
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    if (entries.inner == 1) {
      return ForEachStrip(
          ctx.device(), entries.outer, picks.count, 1,
          LODFLOW_LAMBDA(int64_t outer, int64_t first, int width) {
            for (int64_t i = first; i < first + width; ++i) {
              const int64_t pick = picks[i];
              result[outer * picks.count + i] = pick >= 0 ? in[outer * entries.count + pick] : T();
            }
          });
    }
    ForEachStrip(
        ctx.device(), entries.outer * picks.count, entries.inner, 1,
        LODFLOW_LAMBDA(int64_t item, int64_t first, int width) {
          const int64_t pick = picks[item % picks.count];
          const int64_t from = (item / picks.count * entries.count + pick) * entries.inner;
          for (int64_t j = first; j < first + width; ++j) {
            result[item * entries.inner + j] = pick >= 0 ? in[from + j] : T();
          }
        });
  }
};

struct GatherGrad : GatherBase {
  explicit GatherGrad(const OpDesc* desc, GatherForm form = GatherForm::kGather)
      : GatherBase(desc, kShapeOnly, form) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X. Repeated entries add up.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), OutDims(ctx));
    ctx.ShareShape(x, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit entries = Entries(ctx);
    const Picks picks = PicksOf(ctx);
    const int64_t count = picks.count;
    int64_t* rows = ctx.Scratch<int64_t>(entries.outer * count);
    ForEachStrip(
        ctx.device(), entries.outer, count, 1,
        LODFLOW_LAMBDA(int64_t outer, int64_t first, int width) {
          for (int64_t i = first; i < first + width; ++i) {
            const int64_t pick = picks[i];
            rows[outer * count + i] = pick >= 0 ? outer * entries.count + pick : -1;
          }
        });
    ctx.device().AddRows({kTypeOf<T>, rows, ctx.Read<T>(dout), entries.outer * count, entries.inner,
                          entries.outer * entries.count, -1},
                         ctx.WriteZeros<T>(dx));
  }
};

LODFLOW_OPERATOR(gather, Gather, PlainGradient, "Picks entries along an axis.");
LODFLOW_KERNELS(gather, Gather, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(gather, GatherGrad, float, double);

template <class Base, GatherForm kForm>
struct InForm : Base {
  explicit InForm(const OpDesc* desc) : Base(desc, kForm) {}
};
template <class Base>
using AlongDim = InForm<Base, GatherForm::kIndexSelect>;
template <class Base>
using Taking = InForm<Base, GatherForm::kTake>;

LODFLOW_OPERATOR(index_select, AlongDim<Gather>, PlainGradient, "The same as gather.");
LODFLOW_KERNELS(index_select, AlongDim<Gather>, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(index_select, AlongDim<GatherGrad>, float, double);
LODFLOW_OPERATOR(take, Taking<Gather>, PlainGradient,
                 "Like gather, but the axes of Index replace the one of X, as in NumPy.");
LODFLOW_KERNELS(take, Taking<Gather>, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(take, Taking<GatherGrad>, float, double);

template <class T>
void SetOnes(Context& ctx, Indices ids, int64_t count, int64_t depth, bool lenient, T* rows) {
  const FaultReporter faults = ctx.Faults("id {0} is outside a depth of {1}");
  ForEachStrip(
      ctx.device(), count, 1, 1, LODFLOW_LAMBDA(int64_t row, int64_t, int) {
        const int64_t id = ids[row];
        if (lenient ? id >= 0 && id < depth : faults.InRange(id, depth)) rows[row * depth + id] = 1;
      });
}

template <bool kAppends>
struct OneHot : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", kAppends ? "Integer ids." : "Integer ids, [..., 1].");
  OutputSlot out = Output("Out", "`depth` values for each id, with X's LoD.");
  Overridable<int64_t> depth{*this, "depth", std::nullopt, "The number of ids.", "depth_tensor"};
  DataType dtype = Attr("dtype", DataType::kFloat32, "The element type.");
  bool lenient = Attr("allow_out_of_range", false, "Whether a bad id gives zeros, not an error.");
  MaybeScalar scalar = kAppends ? MaybeScalar(*this, "X") : MaybeScalar();

  Independence Independent(Context& /*ctx*/) const override { return RowWise({x}); }

  void InferShape(Context& ctx) const override {
    const Dims dims = scalar.AxesOf(ctx.DimsOf(x));
    const int64_t size = depth.Get(ctx);
    Indices::Check(ctx, x);
    LODFLOW_CHECK(size > 0 || !depth.IsKnown(ctx), "depth is {}; it must be positive", size);
    LODFLOW_CHECK(kAppends || (dims.rank() >= 2 && MayEqual(dims.back(), 1)),
                  "X has the shape {}, but must end in an axis of size 1", dims);
    ctx.SetShape(out, dtype,
                 kAppends ? WithNewAxis(dims, -1, size) : dims.With(dims.rank() - 1, size));
    ctx.ShareLoD(x, out);
  }

  template <class Id>
  void Compute(Context& ctx) const {
    VisitAmong<bool, LODFLOW_NUMBER_TYPES>(dtype, [&]<class T>(T) {
      SetOnes(ctx, Indices(ctx, x), ctx.Input<Tensor>(x).numel(), depth.Get(ctx), lenient,
              ctx.WriteZeros<T>(out));
    });
  }
};

LODFLOW_OPERATOR(one_hot, OneHot<false>, NoGradient,
                 "Replaces the last axis by one that is 1 at the id and 0 elsewhere.");
LODFLOW_KERNELS(one_hot, OneHot<false>, int32_t, int64_t);
LODFLOW_OPERATOR(one_hot_v2, OneHot<true>, NoGradient, "Like one_hot, but appends an axis.");
LODFLOW_KERNELS(one_hot_v2, OneHot<true>, int32_t, int64_t);

struct WhereBase : Operator {
  WhereBase(const OpDesc* desc, unsigned flags)
      : Operator(desc),
        x(Input("X", "The values for true.", flags)),
        y(Input("Y", "The values for false, in the same shape.", flags)) {}
  InputSlot x;
  InputSlot y;
  InputSlot condition = Input("Condition", "bool, in the same shape.");

  void CheckInputs(Context& ctx) const {
    ExpectAllAligned(ctx, {x, y, condition});
    ctx.ExpectSameShape(y, x);
    ctx.ExpectShape(condition, DataType::kBool, ctx.DimsOf(x));
  }
};

struct Where : WhereBase {
  explicit Where(const OpDesc* desc) : WhereBase(desc, 0) {}
  OutputSlot out = Output("Out", "The result, with X's LoD.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({condition, x, y}); }

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx);
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const bool* which = ctx.Read<bool>(condition);
    const T* yes = ctx.Read<T>(x);
    const T* no = ctx.Read<T>(y);
    T* result = ctx.Write<T>(out);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(),
        LODFLOW_LAMBDA(int64_t i) { result[i] = (which[i] ? yes : no)[i]; });
  }
};

struct WhereGrad : WhereBase {
  explicit WhereGrad(const OpDesc* desc) : WhereBase(desc, kShapeOnly) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dy = Output("Y@GRAD", "The gradient of Y.", kOptional);

  void InferShape(Context& ctx) const override {
    CheckInputs(ctx);
    ctx.ExpectSameShape(dout, x);
    ctx.ShareShape(x, dx);
    ctx.ShareShape(y, dy);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const bool* which = ctx.Read<bool>(condition);
    const T* dz = ctx.Read<T>(dout);
    T* dyes = ctx.Write<T>(dx);
    T* dno = ctx.Write<T>(dy);
    ForEach(
        ctx.device(), ctx.Input<Tensor>(x).numel(), LODFLOW_LAMBDA(int64_t i) {
          if (dyes != nullptr) dyes[i] = which[i] ? dz[i] : 0;
          if (dno != nullptr) dno[i] = which[i] ? 0 : dz[i];
        });
  }
};

LODFLOW_OPERATOR(where, Where, PlainGradient, "X where Condition is true, and Y elsewhere.");
LODFLOW_KERNELS(where, Where, bool, LODFLOW_NUMBER_TYPES);
LODFLOW_GRADIENT(where, WhereGrad, float, double);

}  // namespace
}  // namespace lodflow
