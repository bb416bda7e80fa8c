// Picks entries by an index on each of the first axes: out[i] = x[index[i, 0], index[i, 1]].
#include "framework/registry.h"
#include "operators/common/indices.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct Entries {
  // The number of an entry among all of X's, or -1 for a bad index.
  LODFLOW_DEVICE int64_t operator[](int64_t pick) const {
    int64_t entry = 0;
    for (int axis = 0; axis < depth; ++axis) {
      const int64_t index = indices[pick * depth + axis];
      if (!faults.InRange(index, sizes[axis])) return -1;
      entry = entry * sizes[axis] + index;
    }
    return entry;
  }

  Indices indices;
  FaultReporter faults;
  int depth;
  int64_t picks;
  int64_t width;
  int64_t sizes[Dims::kMaxRank] = {};
};

struct GatherNdBase : Operator {
  GatherNdBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), x(Input("X", "Any tensor.", flags)) {}
  InputSlot x;
  InputSlot index = Input("Index", "Integers, [..., k]: an index on each of X's first k axes.");

  Dims OutDims(Context& ctx) const {
    Indices::Check(ctx, index);
    const Dims& dims = ctx.DimsOf(x);
    const Dims& picks = ctx.DimsOf(index);
    LODFLOW_CHECK(picks.back() >= 0 && picks.back() <= dims.rank(),
                  "Index has the shape {}, but must end in a known size of at most {}", picks,
                  dims.rank());
    Dims out(std::span(picks.begin(), picks.end() - 1));
    for (int axis = picks.back(); axis < dims.rank(); ++axis) out.push_back(dims[axis]);
    return out.AtLeast1D();
  }

  Entries EntriesOf(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const Dims& picks = ctx.DimsOf(index);
    const int depth = picks.back();
    Entries entries = {Indices(ctx, index), ctx.Faults("index {0} is outside an axis of size {1}"),
                       depth, picks.Product(0, picks.rank() - 1), dims.Product(depth, dims.rank())};
    std::ranges::copy(dims, entries.sizes);
    return entries;
  }
};

struct GatherNd : GatherNdBase {
  explicit GatherNd(const OpDesc* desc) : GatherNdBase(desc, 0) {}
  OutputSlot out = Output("Out", "Index's axes but the last, then X's after k. It has no LoD.");

  Independence Independent(Context& ctx) const override {
    return RowWise({index}).If(ctx.DimsOf(index).rank() > 1);
  }

  void InferShape(Context& ctx) const override { ctx.SetShape(out, ctx.TypeOf(x), OutDims(ctx)); }

  template <class T>
  void Compute(Context& ctx) const {
    const Entries entries = EntriesOf(ctx);
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEachStrip(
        ctx.device(), entries.picks, entries.width, 1,
        LODFLOW_LAMBDA(int64_t pick, int64_t first, int width) {
          const int64_t entry = entries[pick];
          for (int64_t j = first; j < first + width; ++j) {
            result[pick * entries.width + j] = entry >= 0 ? in[entry * entries.width + j] : T();
          }
        });
  }
};

struct GatherNdGrad : GatherNdBase {
  explicit GatherNdGrad(const OpDesc* desc) : GatherNdBase(desc, kShapeOnly) {}
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X. Repeated entries add up.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), OutDims(ctx));
    ctx.ShareShape(x, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Entries entries = EntriesOf(ctx);
    int64_t* rows = ctx.Scratch<int64_t>(entries.picks);
    ForEachStrip(
        ctx.device(), entries.picks, 1, 1,
        LODFLOW_LAMBDA(int64_t pick, int64_t, int) { rows[pick] = entries[pick]; });
    ctx.device().AddRows({kTypeOf<T>, rows, ctx.Read<T>(dout), entries.picks, entries.width,
                          ctx.DimsOf(x).Product(0, entries.depth), -1},
                         ctx.WriteZeros<T>(dx));
  }
};

LODFLOW_OPERATOR(gather_nd, GatherNd, PlainGradient, "Picks entries by several indices each.");
LODFLOW_KERNELS(gather_nd, GatherNd, LODFLOW_ALL_TYPES);
LODFLOW_GRADIENT(gather_nd, GatherNdGrad, float, double);

}  // namespace
}  // namespace lodflow
