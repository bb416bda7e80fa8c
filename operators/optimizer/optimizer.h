// What all optimizers share. Each output may be the memory of its input, and nothing is written
// once a kernel of the run has raised a fault.
#pragma once

#include <string>

#include "framework/registry.h"
#include "platform/expression.h"
#include "platform/grouped_for_each.h"

namespace lodflow {
inline namespace LODFLOW_TARGET {

/// A float32 or float64 scalar input, as a kernel reads it. The CPU reads it once, before its loop.
template <class T>
class Scalar {
 public:
  Scalar(Context& ctx, InputSlot slot)
      : data_(ctx.ReadBytes(slot)), wide_(ctx.TypeOf(slot) == DataType::kFloat64) {
    if (!kOnGpu) value_ = Load();
  }
  LODFLOW_DEVICE T operator*() const { return kOnGpu ? Load() : value_; }

 private:
  LODFLOW_HOST_DEVICE T Load() const {
    return wide_ ? static_cast<T>(*static_cast<const double*>(data_))
                 : static_cast<T>(*static_cast<const float*>(data_));
  }

  const void* data_;
  bool wide_;
  T value_ = 0;
};

// Calls `body(i, g)` for some elements of a row of the gradient, or of all of a dense one.
template <class T, class Body>
struct ElementUpdate {
  const Fault* fault;
  const T* gradient;
  const int64_t* ids;
  int64_t width;
  Body body;

  // On the CPU, a fault ends the run before an optimizer starts.
  LODFLOW_DEVICE void operator()(int64_t i) const {
    if (!kOnGpu || fault->raised == 0) body(i, gradient[i]);
  }
  LODFLOW_DEVICE void operator()(int64_t row, int64_t column, int count) const {
    if (ids[row] < 0 || fault->raised != 0) return;
    for (int64_t j = column; j < column + count; ++j) {
      body(ids[row] * width + j, gradient[row * width + j]);
    }
  }
};

struct OptimizerOperator : Operator {
  /// An input, and the output that is its next value.
  struct State {
    InputSlot in;
    OutputSlot out;
  };

  /// `lazy` says that a row whose gradient is zero may be left alone.
  OptimizerOperator(const OpDesc* desc, bool lazy) : Operator(desc), lazy(lazy) {}
  bool lazy;
  State param = MakeState("Param", "The parameter, p.");
  InputSlot grad = Input("Grad", "Its gradient, g.", lazy ? kSparse : 0U);
  InputSlot learning_rate = Input("LearningRate", "A scalar, lr.");

  State MakeState(const std::string& name, std::string_view doc, unsigned flags = 0) {
    const InputSlot in = Input(name, doc);
    return {in, InPlaceOutput(name + "Out", "The next value of " + name + ".", in, flags)};
  }

  void InferShape(Context& ctx) const override {
    ExpectGradient(ctx, grad, param.in);
    ExpectFloatScalar(ctx, learning_rate);
    InferState(ctx, param);
  }

  static void ExpectGradient(Context& ctx, InputSlot gradient, InputSlot parameter) {
    const DataType type = ctx.TypeOf(parameter);
    LODFLOW_CHECK(type >= DataType::kFloat32, "cannot train {} in {}", ctx.Name(parameter), type);
    if (ctx.Find(gradient)->Holds<SelectedRows>()) {
      const auto& rows = ctx.Input<SelectedRows>(gradient);
      ctx.ExpectShape(parameter, rows.values.dtype(), rows.dims());
    } else {
      ctx.ExpectSameShape(gradient, parameter);
    }
  }

  void InferState(Context& ctx, State state) const {
    ctx.ExpectSameShape(state.in, param.in);
    LODFLOW_CHECK(ctx.Wants(state.out), "the next value of {} has no name", ctx.Name(state.in));
    ctx.ShareShape(state.in, state.out);
  }

  static void ExpectFloatScalar(Context& ctx, InputSlot slot) {
    ctx.ExpectScalar(slot);
    if (ctx.TypeOf(slot) != DataType::kFloat64) ctx.ExpectType(slot, DataType::kFloat32);
  }

  /// Calls `body(i, g)` for each element that has a gradient. It writes the next value of `states`.
  template <class T, class Body>
  void Update(Context& ctx, std::initializer_list<State> states, const Body& body) const {
    if (!ctx.Find(grad)->Holds<SelectedRows>()) {
      return GroupedForEach(
          ctx.device(), ctx.Input<Tensor>(grad).numel(),
          ElementUpdate<T, Body>{ctx.FaultWord(), ctx.Read<T>(grad), nullptr, 0, body});
    }
    for (const State& state : states) {
      const CopyRange all = {ctx.WriteBytes(state.out), ctx.ReadBytes(state.in),
                             ctx.Input<Tensor>(state.in).bytes()};
      if (all.to != all.from) ctx.device().CopyRanges({&all, 1});
    }
    const auto& rows = ctx.Input<SelectedRows>(grad);
    const int64_t width = rows.dims().With(0, 1).Product();
    ForEachStrip(ctx.device(), rows.ids.numel(), width, 4,
                 ElementUpdate<T, Body>{ctx.FaultWord(), rows.values.data<T>(),
                                        rows.ids.data<int64_t>(), width, body});
  }
};

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
