// Indexing on several axes at once. Two operators turn indices into positions in the flattened
// tensor, from which `take` reads and to which `put` writes.
#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/common/indices.h"
#include "platform/expression.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

// A shape that a kernel can capture.
struct PlainSizes {
  explicit PlainSizes(const Dims& dims) { std::ranges::copy(dims, of); }
  int64_t of[Dims::kMaxRank] = {};
};

struct PositionsBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The tensor that is indexed.", kShapeOnly);
  InputSlot index = Input("Index", "Integers. Below 0 counts from the end.");
  OutputSlot out = Output("Out", "The int64 positions, with no LoD.");

  struct Checked {
    LODFLOW_DEVICE int64_t operator()(int64_t i, int64_t size) const {
      const int64_t value = indices[i];
      if (value < 0 && value >= -size) return value + size;
      return faults.InRange(value, size) ? value : 0;
    }
    Indices indices;
    FaultReporter faults;
  };
  Checked IndicesOf(Context& ctx) const {
    return {Indices(ctx, index), ctx.Faults("index {0} is outside an axis of size {1}")};
  }
};

struct PositionsAlong : PositionsBase {
  using PositionsBase::PositionsBase;
  int axis = Attr("axis", 0, "The axis on which Index replaces an element's own index.");

  void InferShape(Context& ctx) const override {
    Indices::Check(ctx, index);
    const Dims &dims = ctx.DimsOf(x), &picks = ctx.DimsOf(index);
    bool fits = picks.rank() == dims.rank();
    for (int i = 0; fits && i < dims.rank(); ++i)
      fits = i == dims.Axis(axis) || dims[i] == kUnknown || picks[i] <= dims[i];
    LODFLOW_CHECK(fits, "indices of the shape {} do not fit in {}", picks, dims);
    ctx.SetShape(out, DataType::kInt64, picks);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const int at = dims.Axis(axis), last = dims.rank() - 1;
    const PlainSizes picks(ctx.DimsOf(index)), strides(StridesOf(dims));
    const int64_t size = dims[at];
    const Checked indices = IndicesOf(ctx);
    auto* positions = ctx.Write<int64_t>(out);
    ForEachStrip(
        ctx.device(), ctx.DimsOf(index).Product(0, last), picks.of[last], 2,
        LODFLOW_LAMBDA(int64_t line, int64_t first, int width) {
          int64_t start = 0;
          for (int64_t i = last - 1, rest = line; i >= 0; rest /= picks.of[i--])
            start += i == at ? 0 : rest % picks.of[i] * strides.of[i];
          for (int64_t j = first; j < first + width; ++j) {
            const int64_t k = line * picks.of[last] + j;
            positions[k] = start + (at == last ? 0 : j) + indices(k, size) * strides.of[at];
          }
        });
  }
};
LODFLOW_OPERATOR(positions_along_axis, PositionsAlong, NoGradient,
                 "Where NumPy's take_along_axis reads, among all elements of X.");
LODFLOW_KERNELS(positions_along_axis, PositionsAlong, LODFLOW_ALL_TYPES);

struct PositionsNd : PositionsBase {
  using PositionsBase::PositionsBase;
  int shared = Attr("batch_dims", 0, "How many leading axes X and Index share.");
  int depth = Attr("depth", 1, "The size of Index's last axis, which indexes X's next axes.");

  void InferShape(Context& ctx) const override {
    Indices::Check(ctx, index);
    const Dims &dims = ctx.DimsOf(x), &picks = ctx.DimsOf(index);
    bool fits = shared >= 0 && shared < picks.rank() && depth >= 0 &&
                depth <= dims.rank() - shared && MayEqual(picks.back(), depth);
    for (int i = 0; fits && i < shared; ++i) fits = MayEqual(picks[i], dims[i]);
    LODFLOW_CHECK(fits, "indices of the shape {} do not fit {}", picks, dims);
    ctx.SetShape(out, DataType::kInt64, WithoutAxis(picks, picks.rank() - 1));
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Dims& picks = ctx.DimsOf(index);
    const PlainSizes sizes(ctx.DimsOf(x));
    const int64_t each = picks.Product(shared, picks.rank() - 1);
    const int first_axis = shared, axes = depth;
    const Checked indices = IndicesOf(ctx);
    auto* positions = ctx.Write<int64_t>(out);
    ForEachStrip(
        ctx.device(), picks.Product(0, shared), each, 2 * depth,
        LODFLOW_LAMBDA(int64_t batch, int64_t first, int width) {
          for (int64_t k = batch * each + first; k < batch * each + first + width; ++k) {
            int64_t position = batch;
            for (int i = 0; i < axes; ++i) {
              const int64_t size = sizes.of[first_axis + i];
              position = position * size + indices(k * axes + i, size);
            }
            positions[k] = position;
          }
        });
  }
};
LODFLOW_OPERATOR(positions_nd, PositionsNd, NoGradient,
                 "The position of each tuple of indices, among X's first batch_dims + depth axes.");
LODFLOW_KERNELS(positions_nd, PositionsNd, LODFLOW_ALL_TYPES);

struct Put : Operator {
  enum Reduction { kNone, kAdd, kMultiply, kMax, kMin };

  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  InputSlot index = Input("Index", "int64 positions among X's first `axes` axes.");
  InputSlot updates = Input("Updates", "Index's axes, and then the rest of X's.");
  OutputSlot out = Output("Out", "X with the new values, and with no LoD.");
  int axes = Attr("axes", 1, "How many leading axes of X a position covers.");
  int reduction = Choice("reduction", {"none", "add", "mul", "max", "min"},
                         "How a new value is combined with the old. With none, the last wins.");

  std::vector<InputSlot> Copies() const override {
    return reduction == kNone ? std::vector{x, updates} : std::vector<InputSlot>();
  }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    LODFLOW_CHECK(axes >= 0 && axes <= dims.rank(), "the shape {} has no {} axes", dims, axes);
    ctx.ExpectType(index, DataType::kInt64);
    Dims wanted = ctx.DimsOf(index);
    for (int axis = axes; axis < dims.rank(); ++axis) wanted.push_back(dims[axis]);
    ctx.ExpectShape(updates, ctx.TypeOf(x), wanted);
    ctx.SetShape(out, ctx.TypeOf(x), dims);
  }

  // Each column takes its updates in order, so that equal positions give the same result each time.
  template <class T>
  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const int64_t rows = dims.Product(0, axes), columns = dims.Product(axes, dims.rank());
    const int64_t count = ctx.DimsOf(index).Product();
    const auto* positions = ctx.Read<int64_t>(index);
    const T* values = ctx.Read<T>(updates);
    const CopyRange all = {ctx.WriteBytes(out), ctx.ReadBytes(x), ctx.Input<Tensor>(x).bytes()};
    ctx.device().CopyRanges({&all, 1});
    T* result = ctx.Write<T>(out);
    const int how = reduction;
    const FaultReporter faults = ctx.Faults("position {0} is outside {1} rows");
    ForEachStrip(
        ctx.device(), 1, columns, count, LODFLOW_LAMBDA(int64_t, int64_t first, int width) {
          for (int64_t i = 0; i < count; ++i) {
            if (!faults.InRange(positions[i], rows)) continue;
            for (int64_t j = first; j < first + width; ++j) {
              T& old = result[positions[i] * columns + j];
              const T value = values[i * columns + j];
              if (how == kNone) old = value;
              if (how == kAdd) old += value;
              if (how == kMultiply) old *= value;
              if (how == kMax) old = Max(old, value);
              if (how == kMin) old = Min(old, value);
            }
          }
        });
  }
};
LODFLOW_OPERATOR(put, Put, NotDifferentiable, "A copy with other values at some positions.");
LODFLOW_KERNELS(put, Put, LODFLOW_NUMBER_TYPES);

}  // namespace
}  // namespace lodflow
