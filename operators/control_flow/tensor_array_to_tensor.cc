#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/common/joining.h"

namespace lodflow {
namespace {

struct ArrayToTensorBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "An array with no unwritten entries.");
  int axis = Attr("axis", 0, "The axis on which the entries are joined.");
  bool stack = Attr("use_stack", false, "Whether that is a new axis.");

  // An entry's shape as a part of the result, and the axis in it.
  std::pair<Dims, int> PartDims(const Dims& entry) const {
    const Dims dims = stack ? WithNewAxis(entry, axis, 1) : entry;
    return {dims, dims.Axis(axis)};
  }

  Tensor Joined(Context& ctx) const {
    const auto& array = ctx.Input<TensorArray>(x);
    const LoDTensor like =
        array.size() > 0 ? array.Written(0) : (ctx.building() ? array.Prototype() : array.NoRows());
    auto [dims, at] = PartDims(like.dims());
    dims[at] = ctx.AtRunTime(0);
    for (int64_t t = 0; t < array.size(); ++t) {
      const LoDTensor& entry = array.Written(t);
      LODFLOW_CHECK(entry.dtype() == like.dtype(), "entry {} is {}, but entry 0 is {}", t,
                    entry.dtype(), like.dtype());
      dims = JoinedDims(dims, PartDims(entry.dims()).first, at);
    }
    return {like.dtype(), dims};
  }

  int64_t RowsBeforeAxis(const Dims& joined) const { return joined.Product(0, joined.Axis(axis)); }

  template <class Pointer, class Array>
  static PooledVector<Pointer> Entries(Array& array) {
    PooledVector<Pointer> entries;
    for (auto& entry : array.entries) entries.push_back(&entry);
    return entries;
  }
};

struct ArrayToTensor : ArrayToTensorBase {
  using ArrayToTensorBase::ArrayToTensorBase;
  OutputSlot out = Output("Out", "The joined entries, with no LoD.");
  OutputSlot sizes = Output("OutIndex", "int32: each entry's own size on `axis`.", kOptional);

  void InferShape(Context& ctx) const override {
    const Tensor joined = Joined(ctx);
    ctx.SetShape(out, joined.dtype(), joined.dims());
    ctx.SetShape(sizes, DataType::kInt32, {ctx.AtRunTime(ctx.Input<TensorArray>(x).size())});
  }

  void Compute(Context& ctx) const {
    const auto& array = ctx.Input<TensorArray>(x);
    Tensor& joined = *ctx.Output<Tensor>(out);
    JoinParts(ctx.device(), Entries<const Tensor*>(array), RowsBeforeAxis(joined.dims()), joined);
    if (!ctx.Wants(sizes)) return;
    const int at = joined.dims().Axis(axis);
    PooledVector<int32_t> own;
    for (const LoDTensor& entry : array.entries) {
      own.push_back(at < entry.dims().rank() ? static_cast<int32_t>(entry.dims()[at]) : 1);
    }
    ctx.device().Copy(ctx.WriteBytes(sizes), ctx.place(), own.data(), Place::Cpu(),
                      ctx.Output<Tensor>(sizes)->bytes());
  }
};

struct ArrayToTensorGrad : ArrayToTensorBase {
  using ArrayToTensorBase::ArrayToTensorBase;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    const Tensor joined = Joined(ctx);
    ctx.ExpectShape(dout, joined.dtype(), joined.dims());
    if (auto* gradients = ctx.Output<TensorArray>(dx)) {
      *gradients = ctx.Input<TensorArray>(x);
      for (LoDTensor& entry : gradients->entries) entry.DropMemory();
    }
  }

  void Compute(Context& ctx) const {
    const auto parts = Entries<Tensor*>(*ctx.Output<TensorArray>(dx));
    SplitParts(ctx.device(), ctx.Input<Tensor>(dout), RowsBeforeAxis(ctx.DimsOf(dout)), parts,
               parts);
  }
};

LODFLOW_OPERATOR(tensor_array_to_tensor, ArrayToTensor, PlainGradient,
                 "Concatenates or stacks the entries of an array.");
LODFLOW_GRADIENT(tensor_array_to_tensor, ArrayToTensorGrad);

}  // namespace
}  // namespace lodflow
