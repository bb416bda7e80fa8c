// Small tensors that are worked out on the host.
#include <cmath>

#include "framework/registry.h"
#include "operators/common/host_operator.h"
#include "operators/common/paddle2.h"

namespace lodflow {
namespace {

struct Shape : Operator {
  using Operator::Operator;
  InputSlot input = Input("Input", "Any tensor.", kShapeOnly);
  OutputSlot out = Output("Out", "int32, one size for each axis, on the host.");
  MaybeScalar scalar{*this, "Input"};

  bool RunsOnHost() const override { return true; }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, DataType::kInt32, {scalar.AxesOf(ctx.DimsOf(input)).rank()});
  }

  void Compute(Context& ctx) const {
    int32_t* sizes = ctx.Write<int32_t>(out);
    for (const int64_t size : scalar.AxesOf(ctx.DimsOf(input))) {
      LODFLOW_CHECK(std::in_range<int32_t>(size), "the size {} does not fit in int32", size);
      *sizes++ = static_cast<int32_t>(size);
    }
  }
};
LODFLOW_OPERATOR(shape, Shape, NoGradient, "The shape of a tensor.");

struct Size : Operator {
  using Operator::Operator;
  InputSlot input = Input("Input", "Any tensor.", kShapeOnly);
  OutputSlot out = Output("Out", "One int64, on the host.");

  bool RunsOnHost() const override { return true; }
  void InferShape(Context& ctx) const override { ctx.SetShape(out, DataType::kInt64, {1}); }
  void Compute(Context& ctx) const { *ctx.Write<int64_t>(out) = ctx.DimsOf(input).Product(); }
};
LODFLOW_OPERATOR(size, Size, NoGradient, "The number of elements of a tensor.");

struct Arange : Operator {
  using Operator::Operator;
  InputSlot start = Input("Start", "One number: the first value.", kHostValue);
  InputSlot end = Input("End", "The bound, which is left out.", kHostValue);
  InputSlot step = Input("Step", "The distance between values; not 0.", kHostValue);
  OutputSlot out = Output("Out", "A vector of Start's type.");

  // A long double holds any int64 exactly.
  static long double Value(Context& ctx, InputSlot slot) {
    if (IsFloat(ctx.TypeOf(slot))) return ctx.HostValue<double>(slot);
    return ctx.HostValue<int64_t>(slot);
  }

  int64_t Count(Context& ctx) const {
    const long double distance = Value(ctx, end) - Value(ctx, start);
    long double steps = distance / Value(ctx, step);
    // In the inputs' own precision, 0.3 is three steps of 0.1 and no more.
    if (ctx.TypeOf(start) == DataType::kFloat32) steps = static_cast<float>(steps);
    if (ctx.TypeOf(start) == DataType::kFloat64) steps = static_cast<double>(steps);
    LODFLOW_CHECK(std::abs(steps) < 0x1p56L, "steps of {} do not cover a distance of {}",
                  static_cast<double>(Value(ctx, step)), static_cast<double>(distance));
    return std::max<int64_t>(0, std::ceil(steps));
  }

  void InferShape(Context& ctx) const override {
    bool known = true;  // It is while a program is built too, for constants.
    for (const InputSlot slot : {start, end, step}) {
      known &= ctx.Input<Tensor>(slot).has_memory();
      ctx.ExpectScalar(slot);
      ctx.ExpectType(slot, ctx.TypeOf(start));
    }
    ctx.SetShape(out, ctx.TypeOf(start), {known ? Count(ctx) : kUnknown});
  }

  void Compute(Context& ctx) const {
    const long double first = Value(ctx, start);
    const long double distance = Value(ctx, step);
    Tensor values = *ctx.Output<Tensor>(out);
    VisitAmong<LODFLOW_NUMBER_TYPES>(values.dtype(), [&]<class T>(T) {
      T* to = reinterpret_cast<T*>(values.Allocate(HostAllocator()));
      for (int64_t i = 0; i < values.numel(); ++i) to[i] = static_cast<T>(first + i * distance);
    });
    ctx.Share(ctx.OnDevice(LoDTensor(values)), out);
  }
};
LODFLOW_OPERATOR(range, Arange, NoGradient, "Evenly spaced numbers, as from NumPy's arange.");

struct Nonzero : HostOperator {
  using HostOperator::HostOperator;
  InputSlot x = Input("X", "bool or integers.", kHostValue);
  OutputSlot out = Output("Out", "int64, [X's rank, count], in the order of the elements.");

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    const PooledVector<int64_t> values =
        ctx.building() ? PooledVector<int64_t>() : ctx.HostValues(x);
    PooledVector<int64_t> indices;
    for (int axis = 0; axis < dims.rank(); ++axis) {
      const int64_t stride = dims.Product(axis + 1, dims.rank());
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        if (values[i] != 0) indices.push_back(i / stride % dims[axis]);
      }
    }
    const int64_t count = ctx.AtRunTime(std::ssize(indices) / dims.rank());
    SetValues(ctx, out, DataType::kInt64, {dims.rank(), count}, indices);
  }
};
LODFLOW_OPERATOR(nonzero, Nonzero, NoGradient, "The indices of the elements that are not zero.");

}  // namespace
}  // namespace lodflow
