#pragma once

#include <algorithm>

#include "framework/context.h"

namespace lodflow {

/// An operator that has done all its work once it knows the shapes of its results, as a search or a
/// filter has. Its inputs are kHostValue, and InferShape writes the values too.
struct HostOperator : Operator {
  using Operator::Operator;

  bool RunsOnHost() const override { return true; }
  /// Having a kernel is what makes the executor bring the inputs to the host.
  void Compute(Context& /*ctx*/) const {}

  /// Gives an output its shape and LoD and, in a run, `values` converted to `type`.
  template <class Value>
  static void SetValues(Context& ctx, OutputSlot slot, DataType type, const Dims& dims,
                        const PooledVector<Value>& values, const LoD& lod = {}) {
    ctx.SetShape(slot, type, dims);
    ctx.SetLoD(slot, lod);
    if (ctx.building() || !ctx.Wants(slot)) return;
    std::byte* memory = ctx.Output<Tensor>(slot)->Allocate(HostAllocator());
    VisitAmong<LODFLOW_NUMBER_TYPES>(
        type, [&]<class T>(T) { std::ranges::copy(values, reinterpret_cast<T*>(memory)); });
  }
};

}  // namespace lodflow
