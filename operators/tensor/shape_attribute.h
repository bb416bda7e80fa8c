// How an operator that makes a tensor from nothing learns its shape.
#pragma once

#include "operators/common/overrides.h"

namespace lodflow {

/// The `shape` attribute. An empty one is a scalar.
inline Dims ShapeAttr(Operator& op) {
  const Dims dims(op.RequiredAttr<std::vector<int64_t>>("shape", "The shape of the result."));
  return dims.AtLeast1D();
}

inline const Dims& Known(const Dims& dims) {
  LODFLOW_CHECK(dims.Product() != kUnknown, "the shape {} has a negative size", dims);
  return dims;
}

/// From `shape`, or from the inputs that override it.
class GivenShape {
 public:
  explicit GivenShape(Operator& op)
      : shape_(op, "shape", "The shape of the result.", {"ShapeTensor", "ShapeTensorList"}, true) {}

  bool IsScalar() const { return !shape_.overridden() && Dims(shape_.attribute()).Product() == 1; }
  Independence Independent() const { return {}; }

  Dims Get(Context& ctx) const {
    const Dims dims = Dims(shape_.Get(ctx)).AtLeast1D();
    return shape_.IsKnown(ctx) ? Known(dims) : dims;
  }

 private:
  OverridableList shape_;
};

/// From `shape`, with one size taken from an input. With `kSequences`, the size of axis 0 is the
/// number of last-level sequences, if there are any.
template <bool kSequences>
class BatchSizeLike {
 public:
  explicit BatchSizeLike(Operator& op)
      : input_(op.Input("Input", "The tensor that gives one size.", kShapeOnly)),
        shape_(ShapeAttr(op)),
        from_(op.Attr(
            "input_dim_idx", 0,
            kSequences ? "Its axis. Axis 0 counts last-level sequences, if any." : "Its axis.")),
        to_(op.Attr("output_dim_idx", 0, "The axis of `shape` that this size replaces.")) {}

  bool IsScalar() const { return false; }
  Independence Independent() const {
    return Independence{Independence::Of::kSequences, {input_}, /*only_counts=*/true}.If(
        from_ == 0 && to_ == 0);
  }

  Dims Get(Context& ctx) const {
    const auto& like = ctx.Input<LoDTensor>(input_);
    const int axis = like.dims().Axis(from_);
    const bool sequences = kSequences && axis == 0 && !like.lod().empty();
    const int64_t size =
        sequences ? ctx.AtRunTime(std::ssize(like.lod().last()) - 1) : like.dims()[axis];
    return Known(shape_.With(shape_.Axis(to_), 0)).With(shape_.Axis(to_), size);
  }

 private:
  InputSlot input_;
  Dims shape_;
  int from_;
  int to_;
};

}  // namespace lodflow
