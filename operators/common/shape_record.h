// Some operators leave their gradient an output XShape in place of X, so that X's memory can go.
// Ours has X's axes and then one of size 0: it has no elements, and X's LoD still fits it.
#pragma once

#include "framework/context.h"
#include "operators/common/axes.h"

namespace lodflow {

/// The forward operator's side. With `kept` false, the operator is an older form that lacks XShape.
class ShapeRecord {
 public:
  ShapeRecord(Operator& op, bool kept)
      : slot_(kept ? op.Output("XShape", "X's shape and LoD, for the gradient.", kOptional)
                   : OutputSlot()) {}

  void Infer(Context& ctx, InputSlot x) const {
    if (!ctx.Wants(slot_)) return;
    ctx.ShareShape(x, slot_, WithNewAxis(ctx.DimsOf(x), -1, 0));
  }
  void Write(Context& ctx) const { ctx.WriteBytes(slot_); }

 private:
  OutputSlot slot_;
};

/// The gradient operator's side, which reads XShape or else X.
class RecordedShape {
 public:
  RecordedShape(Operator& op, bool kept)
      : kept_(kept),
        slot_(kept ? op.Input("XShape", "From the forward operator.", kShapeOnly)
                   : op.Input("X", "The forward input.", kShapeOnly)) {}

  Dims dims(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(slot_);
    return kept_ ? WithoutAxis(dims, dims.Axis(-1)) : dims;
  }

  /// Gives `dx` the shape and LoD of X.
  void ShareWith(Context& ctx, OutputSlot dx, DataType dtype) const {
    ctx.SetShape(dx, dtype, dims(ctx));
    ctx.ShareLoD(slot_, dx);
  }

 private:
  bool kept_;
  InputSlot slot_;
};

}  // namespace lodflow
