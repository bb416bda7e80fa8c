// Operators that find the largest or smallest values along an axis.
#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/common/kept_lod.h"
#include "operators/common/overrides.h"
#include "operators/nn/softmax.h"

namespace lodflow {
namespace {

template <class T>
struct Candidate {
  T value;
  int64_t index;  // -1 for none.

  // A total order: NaN, then larger or smaller values, then earlier positions.
  LODFLOW_DEVICE bool Before(const Candidate& other, bool largest) const {
    if (index < 0 || other.index < 0) return other.index < 0;
    const bool nan = value != value;
    if (nan != (other.value != other.value)) return nan;
    return nan || value == other.value ? index < other.index : (value > other.value) == largest;
  }
};

// Each of k passes finds the best candidate after the one that the last pass found. Either result
// may be null.
template <class T, class Index>
void FindBest(DeviceContext& device, AxisSplit lines, int64_t k, bool largest, const T* in,
              T* values, Index* positions) {
  ForEachRow(
      device, lines.outer * lines.inner, lines.count * k * 4,
      LODFLOW_LAMBDA(int64_t row, Team team) {
        using Entry = Candidate<T>;
        const auto better = [&](Entry a, Entry b) { return a.Before(b, largest) ? a : b; };
        const Line line(lines, row, team);
        const Line results({lines.outer, k, lines.inner}, row, team);
        Entry last = {};
        for (int64_t rank = 0; rank < k; ++rank) {
          Entry best = {T(0), -1};
          for (int64_t j = team.lane; j < line.count; j += Team::kSize) {
            const Entry entry = {in[line[j]], j};
            if (rank == 0 || last.Before(entry, largest)) best = better(entry, best);
          }
          last = team.Reduce(best, better);
          if (team.lane != 0) continue;
          if (values != nullptr) values[results[rank]] = last.value;
          if (positions != nullptr) positions[results[rank]] = static_cast<Index>(last.index);
        }
      });
}

// A merge sort that keeps the first k of each run. An element finds its place by a binary search in
// the other run, so the workers of a team need not wait for each other within a pass.
template <class T>
void SortBest(Context& ctx, AxisSplit lines, int64_t k, bool largest, const T* in, T* values,
              int64_t* positions) {
  const int64_t n = lines.count;
  int64_t* scratch = ctx.Scratch<int64_t>(2 * lines.outer * n * lines.inner);
  ForEachRow(
      ctx.device(), lines.outer * lines.inner, n * 64, LODFLOW_LAMBDA(int64_t row, Team team) {
        const Line line(lines, row, team);
        const auto entry = [&](int64_t j) { return Candidate<T>{in[line[j]], j}; };
        int64_t* order = scratch + 2 * row * n;
        int64_t* merged = order + n;
        for (int64_t j = team.lane; j < n; j += Team::kSize) order[j] = j;
        for (int64_t width = 1; width < n; width *= 2) {
          team.Sync();
          for (int64_t j = team.lane; j < n; j += Team::kSize) {
            const int64_t rank = j & (width - 1), other = (j - rank) ^ width;
            if (rank >= k) continue;
            const Candidate<T> own = entry(order[j]);
            int64_t ahead = 0;
            for (int64_t end = Min(Min(width, k), n - other); ahead < end;) {
              const int64_t middle = (ahead + end) / 2;
              const bool before = entry(order[other + middle]).Before(own, largest);
              ahead = before ? middle + 1 : ahead;
              end = before ? end : middle;
            }
            merged[(other & ~width) + rank + ahead] = own.index;
          }
          int64_t* const spare = order;
          order = merged;
          merged = spare;
        }
        team.Sync();
        const Line results({lines.outer, k, lines.inner}, row, team);
        for (int64_t rank = team.lane; rank < k; rank += Team::kSize) {
          values[results[rank]] = in[line[order[rank]]];
          if (positions != nullptr) positions[results[rank]] = order[rank];
        }
      });
}

template <bool kV2>
struct TopK : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The k values from each line, best first.");
  OutputSlot indices =
      Output("Indices", "Their int64 positions. Ties go to the earlier.", kOptional);
  Overridable<int64_t> count{*this, "k", 1, "How many to keep.", "K"};
  int axis = kV2 ? Attr("axis", -1, "The axis to search.") : -1;
  bool largest = !kV2 || Attr("largest", true, "Whether to find the largest or the smallest.");

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(ctx.DimsOf(x).Axis(axis) != 0);
  }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    const int at = dims.Axis(axis);
    const int64_t k = count.Get(ctx);
    LODFLOW_CHECK(
        !count.IsKnown(ctx) || (k >= (kV2 ? 0 : 1) && (k <= dims[at] || dims[at] == kUnknown)),
        "k is {}, but axis {} has {} elements", k, at, dims[at]);
    ctx.SetShape(out, ctx.TypeOf(x), dims.With(at, k));
    ctx.SetShape(indices, DataType::kInt64, dims.With(at, k));
    if (at == 0) return;
    ctx.ShareLoD(x, out);
    ctx.ShareLoD(x, indices);
  }

  template <class T>
  void Compute(Context& ctx) const {
    constexpr int64_t kMostPasses = 32;
    const AxisSplit lines = ctx.DimsOf(x).Around(ctx.DimsOf(x).Axis(axis));
    const int64_t k = count.Get(ctx);
    T* values = ctx.Write<T>(out);
    int64_t* positions = ctx.Write<int64_t>(indices);
    if (k > kMostPasses) return SortBest(ctx, lines, k, largest, ctx.Read<T>(x), values, positions);
    FindBest(ctx.device(), lines, k, largest, ctx.Read<T>(x), values, positions);
  }
};

template <bool kV2>
struct TopKGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.", kShapeOnly);
  InputSlot indices = Input("Indices", "From the forward operator.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);
  int axis = kV2 ? Attr("axis", -1, "As in the forward operator.") : -1;

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    ctx.ExpectShape(dout, ctx.TypeOf(x), dims.With(dims.Axis(axis), kUnknown));
    ctx.ExpectShape(indices, DataType::kInt64, ctx.DimsOf(dout));
    ctx.ShareShape(x, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const AxisSplit lines = ctx.DimsOf(x).Around(ctx.DimsOf(x).Axis(axis));
    const AxisSplit kept = ctx.DimsOf(dout).Around(ctx.DimsOf(x).Axis(axis));
    const int64_t* positions = ctx.Read<int64_t>(indices);
    const T* dy = ctx.Read<T>(dout);
    T* result = ctx.WriteZeros<T>(dx);
    const FaultReporter faults = ctx.Faults("index {0} is outside an axis of size {1}");
    ForEachRow(
        ctx.device(), kept.outer * kept.inner, kept.count, LODFLOW_LAMBDA(int64_t row, Team team) {
          const Line line(lines, row, team);
          Line(kept, row, team).ForEach([&](int64_t i) {
            if (faults.InRange(positions[i], line.count)) result[line[positions[i]]] = dy[i];
          });
        });
  }
};

LODFLOW_OPERATOR(top_k, TopK<false>, PlainGradient,
                 "The largest values on the last axis. Both results keep the LoD.");
LODFLOW_KERNELS(top_k, TopK<false>, LODFLOW_NUMBER_TYPES);
LODFLOW_GRADIENT(top_k, TopKGrad<false>, float, double);
LODFLOW_OPERATOR(top_k_v2, TopK<true>, PlainGradient,
                 "Like top_k, on any axis and for the smallest values too.");
LODFLOW_KERNELS(top_k_v2, TopK<true>, LODFLOW_NUMBER_TYPES);
LODFLOW_GRADIENT(top_k_v2, TopKGrad<true>, float, double);

template <bool kLargest>
struct ArgBest : Operator {
  explicit ArgBest(const OpDesc* desc) : Operator(desc), lod(desc) {}
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output(
      "Out", "The positions, with X's LoD unless axis 0 is searched. Ties go to the earlier.");
  KeptLoD lod;
  int axis = RequiredAttr<int>("axis", "The axis to search.");
  bool keep = Attr("keepdims", false, "Whether that axis stays, with size 1.");
  bool flatten = Attr("flatten", false, "Whether to search all of X, as one vector.");
  int code = Attr("dtype", -1, "The type of the result: int32 or int64, which -1 also means.");
  DataType dtype = code < 0 ? DataType::kInt64 : Attribute(code).As<DataType>();

  AxisSplit Lines(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    return flatten ? AxisSplit{1, dims.Product(), 1} : dims.Around(dims.Axis(axis));
  }

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(!flatten && ctx.DimsOf(x).Axis(axis) != 0);
  }

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(dtype == DataType::kInt32 || dtype == DataType::kInt64,
                  "dtype is {}, but must be int32 or int64", dtype);
    LODFLOW_CHECK(Lines(ctx).count != 0, "there are no elements to choose from");
    const Dims& dims = ctx.DimsOf(x);
    const AxisSet searched = flatten ? AxisSet().set() : AxisSet().set(dims.Axis(axis));
    ctx.SetShape(out, dtype, Reduced(dims, searched, keep));
    if (!searched[0]) lod.Share(ctx, x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    VisitAmong<int32_t, int64_t>(dtype, [&]<class Index>(Index) {
      FindBest<T>(ctx.device(), Lines(ctx), 1, kLargest, ctx.Read<T>(x), nullptr,
                  ctx.Write<Index>(out));
    });
  }
};

LODFLOW_OPERATOR(arg_max, ArgBest<true>, NoGradient, "Where the maximum along an axis is.");
LODFLOW_KERNELS(arg_max, ArgBest<true>, LODFLOW_NUMBER_TYPES);
LODFLOW_OPERATOR(arg_min, ArgBest<false>, NoGradient, "Where the minimum along an axis is.");
LODFLOW_KERNELS(arg_min, ArgBest<false>, LODFLOW_NUMBER_TYPES);

}  // namespace
}  // namespace lodflow
