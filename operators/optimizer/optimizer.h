// What all optimizers share. Each output may be the memory of its input, and nothing is written
// once a kernel of the run has raised a fault.
#pragma once

#include <string>

#include "framework/registry.h"
#include "platform/expression.h"
#include "platform/for_each.h"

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

template <class Body>
struct UnlessFaulted {
  const Fault* fault;
  Body body;

  // On the CPU, a fault ends the run before an optimizer starts.
  LODFLOW_DEVICE void operator()(int64_t i) const {
    if (!kOnGpu || fault->raised == 0) body(i);
  }
};

struct OptimizerOperator : Operator {
  /// An input, and the output that is its next value.
  struct State {
    InputSlot in;
    OutputSlot out;
  };

  using Operator::Operator;
  State param = MakeState("Param", "The parameter, p.");
  InputSlot grad = Input("Grad", "Its gradient, g.");
  InputSlot learning_rate = Input("LearningRate", "A scalar, lr.");

  State MakeState(const std::string& name, std::string_view doc, unsigned flags = 0) {
    const InputSlot in = Input(name, doc);
    return {in, InPlaceOutput(name + "Out", "The next value of " + name + ".", in, flags)};
  }

  void InferShape(Context& ctx) const override {
    const DataType type = ctx.TypeOf(param.in);
    LODFLOW_CHECK(type >= DataType::kFloat32, "cannot train {} in {}", ctx.Name(param.in), type);
    ctx.ExpectSameShape(grad, param.in);
    ExpectFloatScalar(ctx, learning_rate);
    InferState(ctx, param);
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

  template <class Body>
  static void Update(Context& ctx, State state, const Body& body) {
    ForEach(ctx.device(), ctx.Input<Tensor>(state.in).numel(),
            UnlessFaulted<Body>{ctx.FaultWord(), body});
  }
};

}  // namespace LODFLOW_TARGET
}  // namespace lodflow
