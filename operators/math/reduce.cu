#include <limits>

#include "framework/decomposition.h"
#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/common/box_copy.h"
#include "operators/common/team_sums.h"
#include "operators/math/formula.h"
#include "operators/tensor/convert.h"

namespace lodflow {
namespace {

// A reduction is a way to combine two values, and the result for none.

struct Sum {
  static constexpr auto kBy = ReducedAxes::By::kSum;
  template <class T>
  static constexpr T kOfNone = 0;
  template <class T>
  LODFLOW_HOST_DEVICE static T Of(T a, T b) {
    return a + b;
  }
};
struct Average : Sum {
  static constexpr auto kBy = ReducedAxes::By::kMean;
};

struct Prod {
  static constexpr auto kBy = ReducedAxes::By::kProduct;
  template <class T>
  static constexpr T kOfNone = 1;
  template <class T>
  LODFLOW_HOST_DEVICE static T Of(T a, T b) {
    return a * b;
  }
};

// NaN wins.
template <bool kLargest>
struct Extreme {
  static constexpr auto kBy = kLargest ? ReducedAxes::By::kMax : ReducedAxes::By::kMin;
  template <class T, class Limits = std::numeric_limits<T>>
  static constexpr T kOfNone = Limits::has_infinity
                                   ? (kLargest ? -Limits::infinity() : Limits::infinity())
                                   : (kLargest ? Limits::lowest() : Limits::max());
  template <class T>
  LODFLOW_HOST_DEVICE static T Of(T a, T b) {
    const T extreme = (kLargest ? a < b : b < a) ? b : a;  // Two selections, and no branch.
    return b != b ? b : extreme;
  }
};
using Largest = Extreme<true>;
using Smallest = Extreme<false>;

// Reduces each `length` entries of the axis: [outer, count, inner] gives [outer, parts, inner].
template <class Reduction, class T>
void ReduceParts(DeviceContext& device, const T* in, AxisSplit axis, int64_t length, int64_t parts,
                 T* out) {
  const T none = Reduction::template kOfNone<T>;
  if (axis.inner == 1) {
    using Word = std::conditional_t<sizeof(T) < sizeof(int), int, T>;  // A team exchanges words.
    ForEachRow(
        device, axis.outer * parts, std::min(length, axis.count),
        LODFLOW_LAMBDA(int64_t item, Team team) {
          const T* line = in + item / parts * axis.count;
          const int64_t begin = item % parts * length;
          const int64_t end = Min(begin + length, axis.count);
          Word value = none;
          if (Reduction::kBy == Prod::kBy) {  // Another order could overflow where this does not.
            for (int64_t j = begin + team.lane; j < end; j += Team::kSize) {
              value = Reduction::template Of<Word>(value, line[j]);
            }
          } else {
            value = WorkerReduce(
                team, begin, end, none, [](T a, T b) { return Reduction::Of(a, b); },
                [&](int64_t j) { return line[j]; });
          }
          value = team.Reduce(value, [](Word a, Word b) { return Reduction::Of(a, b); });
          if (team.lane == 0) out[item] = value;
        });
    return;
  }
  ForEachStrip(
      device, axis.outer * parts, axis.inner, std::min(length, axis.count),
      LODFLOW_LAMBDA(int64_t item, int64_t first, int width) {
        const T* strip = in + item / parts * axis.count * axis.inner + first;
        const int64_t begin = item % parts * length;
        T values[kStripWidth];
        for (int k = 0; k < width; ++k) values[k] = none;
        for (int64_t j = begin; j < Min(begin + length, axis.count); ++j) {
          for (int k = 0; k < width; ++k) {
            values[k] = Reduction::Of(values[k], strip[j * axis.inner + k]);
          }
        }
        for (int k = 0; k < width; ++k) out[item * axis.inner + first + k] = values[k];
      });
}

// A long axis goes in rounds, so that it is shared among many workers, in a fixed order.
template <class Reduction, class T>
void ReduceAxis(Context& ctx, const T* in, AxisSplit axis, T* out) {
  if constexpr (std::is_base_of_v<Sum, Reduction> && std::is_floating_point_v<T>) {
    ctx.device().SumAxis(kTypeOf<T>, in, axis, 1, out);
  } else {
    const int64_t length = axis.inner == 1 ? 2048 : 128;
    while (axis.count > length) {
      const int64_t parts = (axis.count + length - 1) / length;
      T* partial = ctx.Scratch<T>(axis.outer * parts * axis.inner);
      ReduceParts<Reduction>(ctx.device(), in, axis, length, parts, partial);
      in = partial;
      axis.count = parts;
    }
    ReduceParts<Reduction>(ctx.device(), in, axis, length, 1, out);
  }
}

// Reduces each run of neighbouring axes at once, the last run first.
template <class Reduction, class T>
void ReduceAxes(Context& ctx, const T* in, const Dims& dims, AxisSet axes, T* out) {
  int64_t inner = 1;
  for (int end = dims.rank(); axes.any();) {
    for (; !axes[end - 1]; --end) inner *= dims[end - 1];
    int begin = end;
    while (begin > 0 && axes[begin - 1]) axes[--begin] = false;
    const int64_t outer = dims.Product(0, begin);
    T* to = axes.any() ? ctx.Scratch<T>(outer * inner) : out;
    ReduceAxis<Reduction>(ctx, in, {outer, dims.Product(begin, end), inner}, to);
    in = to;
    end = begin;
  }
}

// An integer mean of nothing stays 0.
template <class T>
void DivideAll(DeviceContext& device, const T* in, int64_t count, int64_t divisor, T* out) {
  const T by = std::is_integral_v<T> ? std::max<int64_t>(divisor, 1) : divisor;
  ForEach(
      device, count, LODFLOW_LAMBDA(int64_t i) { out[i] = in[i] / by; });
}

template <class To, class From>
const To* ReadAs(Context& ctx, InputSlot slot) {
  if constexpr (std::is_same_v<To, From>) {
    return ctx.Read<To>(slot);
  } else {
    To* converted = ctx.Scratch<To>(ctx.DimsOf(slot).Product());
    ConvertAll(ctx.device(), ctx.Read<From>(slot), converted, ctx.DimsOf(slot).Product());
    return converted;
  }
}

struct ReduceBase : Operator {
  ReduceBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), x(Input("X", "Any tensor.", flags)) {}
  InputSlot x;
  std::vector<int64_t> dim = Attr("dim", std::vector<int64_t>{0}, "The axes to reduce; [] is all.");
  bool keep_dim = Attr("keep_dim", false, "Whether they stay, with size 1.");
  bool reduce_all = Attr("reduce_all", false, "Whether to reduce every axis.");

  AxisSet Axes(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    return reduce_all || dim.empty() ? AxisSet((1U << dims.rank()) - 1) : AxesOf(dims, dim);
  }

  // X's shape, with 1 on the reduced axes.
  Dims Kept(Context& ctx) const { return Reduced(ctx.DimsOf(x), Axes(ctx), true); }

  Dims OutDims(Context& ctx) const { return Reduced(ctx.DimsOf(x), Axes(ctx), keep_dim); }
  int64_t TermsOfEach(Context& ctx) const {
    return WithoutAxes(ctx.DimsOf(x), ~Axes(ctx)).Product();
  }
};

struct ReduceForward : ReduceBase {
  ReduceForward(const OpDesc* desc, ReducedAxes::By by) : ReduceBase(desc, 0), by(by) {}
  ReducedAxes::By by;

  Independence Independent(Context& ctx) const override { return RowWise({x}).If(!Axes(ctx)[0]); }
  std::optional<ReducedAxes> Reduces(Context& ctx) const override {
    return ReducedAxes{by, ListOf(ctx.DimsOf(x), Axes(ctx)), keep_dim};
  }
};

template <class Reduction>
struct Reduce : ReduceForward {
  explicit Reduce(const OpDesc* desc) : ReduceForward(desc, Reduction::kBy) {}
  OutputSlot out = Output("Out", "The result. It keeps X's LoD unless axis 0 is reduced.");
  int out_dtype = Attr("out_dtype", -1, "Must be -1 or X's type.");

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(out_dtype < 0 || out_dtype == ToCode(ctx.TypeOf(x)),
                  "out_dtype {} is not X's type; cast X first", out_dtype);
    ctx.SetShape(out, ctx.TypeOf(x), OutDims(ctx));
    if (!Axes(ctx)[0]) ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    T* result = ctx.Write<T>(out);
    ReduceAxes<Reduction>(ctx, ctx.Read<T>(x), ctx.DimsOf(x), Axes(ctx), result);
    if constexpr (std::is_same_v<Reduction, Average>) {
      DivideAll(ctx.device(), result, Kept(ctx).Product(), TermsOfEach(ctx), result);
    }
  }
};

struct ReduceSum : ReduceForward {
  explicit ReduceSum(const OpDesc* desc) : ReduceForward(desc, Sum::kBy) {}
  OutputSlot out = Output("Out", "The result. It keeps X's LoD unless axis 0 is reduced.");
  int code = Attr("out_dtype", -1,
                  "The type of the terms and the result. -1 is X's, but int64 for bool, and for "
                  "int32 if Out is declared so.");
  DataType dtype = code < 0 ? DataType() : Attribute(code).As<DataType>();

  DataType OutType(Context& ctx) const {
    if (code >= 0) return dtype;
    const DataType type = ctx.TypeOf(x);
    const VarDesc* declared = type == DataType::kInt32 ? ctx.Declaration(out) : nullptr;
    const bool widens = declared != nullptr && declared->dtype == DataType::kInt64;
    return widens || type == DataType::kBool ? DataType::kInt64 : type;
  }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, OutType(ctx), OutDims(ctx));
    if (!Axes(ctx)[0]) ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    VisitAmong<LODFLOW_NUMBER_TYPES>(OutType(ctx), [&]<class Term>(Term) {
      ReduceAxes<Sum>(ctx, ReadAs<Term, T>(ctx, x), ctx.DimsOf(x), Axes(ctx), ctx.Write<Term>(out));
    });
  }
};

struct ReduceGrad : ReduceBase {
  using ReduceBase::ReduceBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), OutDims(ctx));
    ctx.ShareShape(x, dx);
  }
};

template <bool kMean>
struct SumGrad : ReduceGrad {
  explicit SumGrad(const OpDesc* desc) : ReduceGrad(desc, kShapeOnly) {}

  template <class T>
  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const Dims kept = Kept(ctx);
    const T* dy = ctx.Read<T>(dout);
    if (kMean) {
      T* shares = ctx.Scratch<T>(kept.Product());
      DivideAll(ctx.device(), dy, kept.Product(), TermsOfEach(ctx), shares);
      dy = shares;
    }
    const Dims from = StridesOf(kept);
    const Dims to = StridesOf(dims);
    Box box;
    for (int i = 0; i < dims.rank(); ++i) box.Add({dims[i], kept[i] == 1 ? 0 : from[i], to[i]});
    CopyBox(ctx.device(), box, dy, ctx.Write<T>(dx));
  }
};

// Elements that tie each get the whole gradient, or if `kShared`, an equal part of it.
template <bool kShared>
struct ExtremeGrad : ReduceGrad {
  struct IfEqual {
    LODFLOW_FORMULA operator()(const T* in) const {
      return Select(in[0] < in[1], T(0), Select(in[0] > in[1], T(0), in[2]));
    }
  };

  explicit ExtremeGrad(const OpDesc* desc) : ReduceGrad(desc, 0) {}
  InputSlot out = Input("Out", "The forward result.");
  Map<IfEqual, 3> map{IfEqual()};

  void InferShape(Context& ctx) const override {
    ReduceGrad::InferShape(ctx);
    ctx.ExpectSameShape(out, dout);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Broadcast back(Kept(ctx), ctx.DimsOf(x));
    T* result = ctx.Write<T>(dx);
    const auto send_to_extremes = [&](const T* values) {
      map.template Run<T>(ctx.device(),
                          {{{ctx.Read<T>(x), {}}, {ctx.Read<T>(out), back}, {values, back}}},
                          result, ctx.Input<Tensor>(x).numel());
    };
    const T* dy = ctx.Read<T>(dout);
    if (!kShared) return send_to_extremes(dy);
    // Sending ones marks the ties, so that they can be counted.
    const int64_t count = Kept(ctx).Product();
    const T one = 1;
    T* shares = ctx.Scratch<T>(count);
    ctx.device().Fill(kTypeOf<T>, shares, count, &one);
    send_to_extremes(shares);
    ReduceAxes<Sum>(ctx, result, ctx.DimsOf(x), Axes(ctx), shares);
    ForEach(
        ctx.device(), count, LODFLOW_LAMBDA(int64_t i) { shares[i] = dy[i] / shares[i]; });
    send_to_extremes(shares);
  }
};

// The passes take a stated maximum or minimum to have reduce_max's gradient, so this states none.
template <class Reduction>
struct SharedExtreme : Reduce<Reduction> {
  using Reduce<Reduction>::Reduce;

  std::optional<ReducedAxes> Reduces(Context& /*ctx*/) const override { return std::nullopt; }

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(this->TermsOfEach(ctx) != 0, "there are no elements to choose from");
    Reduce<Reduction>::InferShape(ctx);
  }

  // This is reduce_max, whose gradient is divided by the number of ties on its way in.
  void Decompose(Context& ctx, Decomposer& d) const override {
    if (!IsFloat(ctx.TypeOf(this->x))) return;
    const auto with_sign = [&](const std::string& value) {
      return std::is_same_v<Reduction, Largest> ? value
                                                : d.Apply("scale", {value}, {{"scale", -1.0}});
    };
    const std::vector<int64_t> axes = ListOf(ctx.DimsOf(this->x), this->Axes(ctx));
    const OpDesc::Attributes along = {{"dim", axes}, {"keep_dim", true}};
    const std::string values = with_sign(d.Input(this->x));
    const std::string top = d.Apply("reduce_max", {values}, along);
    const std::string tied =
        d.Apply("indicator", {values, top}, {{"relation", std::string("equal")}});
    const std::string share =
        d.StopGradient(d.Apply("reciprocal", {d.Apply("reduce_sum", {tied}, along)}));
    const std::string result =
        with_sign(d.Apply("elementwise_add", {d.StopGradient(d.Apply("assign", {top})),
                                              d.Apply("surrogate_slope", {top, share})}));
    d.SetOutput(this->out,
                this->keep_dim ? result : d.Apply("squeeze", {result}, {{"axes", axes}}));
  }
};

// The slope is the product of the other factors. Out / x would be 0 / 0 at a zero, so the zeros are
// counted and left out of the product.
struct ProdGrad : ReduceGrad {
  explicit ProdGrad(const OpDesc* desc) : ReduceGrad(desc, 0) {}

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t count = ctx.Input<Tensor>(x).numel();
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(dx);
    T* is_zero = ctx.Scratch<T>(count);
    ForEach(
        ctx.device(), count, LODFLOW_LAMBDA(int64_t i) {
          is_zero[i] = in[i] == 0 ? 1 : 0;
          result[i] = in[i] == 0 ? 1 : in[i];
        });
    T* zeros = ctx.Scratch<T>(Kept(ctx).Product());
    T* products = ctx.Scratch<T>(Kept(ctx).Product());
    ReduceAxes<Sum>(ctx, is_zero, ctx.DimsOf(x), Axes(ctx), zeros);
    ReduceAxes<Prod>(ctx, result, ctx.DimsOf(x), Axes(ctx), products);
    const Broadcast back(Kept(ctx), ctx.DimsOf(x));
    const T* dy = ctx.Read<T>(dout);
    ForEach(
        ctx.device(), count, LODFLOW_LAMBDA(int64_t i) {
          const int64_t j = back.Source(i);
          result[i] = zeros[j] > is_zero[i] ? 0 : MultiplyNoNan(dy[j], products[j] / result[i]);
        });
  }
};

#define LODFLOW_REDUCTION(type, Reduction, Gradient, doc)         \
  LODFLOW_OPERATOR(type, Reduce<Reduction>, PlainGradient, doc);  \
  LODFLOW_KERNELS(type, Reduce<Reduction>, LODFLOW_NUMBER_TYPES); \
  LODFLOW_GRADIENT(type, Gradient, float, double)

LODFLOW_OPERATOR(reduce_sum, ReduceSum, PlainGradient, "The sum along some axes.");
LODFLOW_KERNELS(reduce_sum, ReduceSum, bool, LODFLOW_NUMBER_TYPES);
LODFLOW_GRADIENT(reduce_sum, SumGrad<false>, float, double);

LODFLOW_REDUCTION(reduce_mean, Average, SumGrad<true>, "The mean along some axes.");
LODFLOW_REDUCTION(reduce_prod, Prod, ProdGrad, "The product along some axes.");
LODFLOW_REDUCTION(reduce_max, Largest, ExtremeGrad<false>,
                  "The maximum along some axes. On a tie, each gets the whole gradient.");
LODFLOW_REDUCTION(reduce_min, Smallest, ExtremeGrad<false>,
                  "The minimum along some axes. On a tie, each gets the whole gradient.");

LODFLOW_OPERATOR(reduce_amax, SharedExtreme<Largest>, PlainGradient,
                 "Like reduce_max, but ties share the gradient, and an empty axis is an error.");
LODFLOW_KERNELS(reduce_amax, SharedExtreme<Largest>, LODFLOW_NUMBER_TYPES);
LODFLOW_GRADIENT(reduce_amax, ExtremeGrad<true>, float, double);
LODFLOW_OPERATOR(reduce_amin, SharedExtreme<Smallest>, PlainGradient,
                 "Like reduce_min, but ties share the gradient, and an empty axis is an error.");
LODFLOW_KERNELS(reduce_amin, SharedExtreme<Smallest>, LODFLOW_NUMBER_TYPES);
LODFLOW_GRADIENT(reduce_amin, ExtremeGrad<true>, float, double);

LODFLOW_OPERATOR(reduce_all, Reduce<Smallest>, NoGradient,
                 "Whether all are true, along some axes.");
LODFLOW_KERNELS(reduce_all, Reduce<Smallest>, bool);
LODFLOW_OPERATOR(reduce_any, Reduce<Largest>, NoGradient, "Whether any is true, along some axes.");
LODFLOW_KERNELS(reduce_any, Reduce<Largest>, bool);

}  // namespace
}  // namespace lodflow
