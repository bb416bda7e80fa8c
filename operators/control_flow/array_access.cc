// Reading and writing one entry of an array. Neither copies any data.
#include "framework/analysis/inference.h"
#include "framework/registry.h"
#include "operators/common/gradient_values.h"

namespace lodflow {
namespace {

struct EntryOperator : Operator {
  using Operator::Operator;
  InputSlot index = Input("I", "One integer: the entry.", kHostValue);

  int64_t Index(Context& ctx) const {
    ctx.ExpectIndex(index);
    return ctx.HostValue<int64_t>(index);
  }

  void InferWrite(Context& ctx, InputSlot value, OutputSlot array) const {
    ctx.ExpectIndex(index);
    if (auto* to = ctx.Output<TensorArray>(array)) {
      to->prototype = EitherOf(to->prototype, ctx.Input<LoDTensor>(value));
    }
  }
};

struct WriteToArray : EntryOperator {
  using EntryOperator::EntryOperator;
  InputSlot x = Input("X", "The value.");
  OutputSlot out = Output("Out", "The array. Its other entries stay.", kUpdated);

  void InferShape(Context& ctx) const override { InferWrite(ctx, x, out); }
  void Run(Context& ctx) const override {
    ctx.Output<TensorArray>(out)->Grow(Index(ctx)) = ctx.Input<LoDTensor>(x);
  }
};

struct WriteToArrayGrad : EntryOperator {
  using EntryOperator::EntryOperator;
  InputSlot x = Input("X", "The value that was written.", kShapeOnly);
  InputSlot dout = Input("Out@GRAD", "The gradient of the array.", kUnsetIsZero);
  OutputSlot dx = Output("X@GRAD", "Its entry I, or zeros.", kOptional);
  OutputSlot rest = Output("Rest", "The same variable as Out@GRAD; it loses that entry.", kUpdated);

  void InferShape(Context& ctx) const override { ctx.ShareShape(x, dx); }
  void Run(Context& ctx) const override {
    const int64_t i = Index(ctx);
    const auto* gradients = ctx.Has(dout) ? &ctx.Input<TensorArray>(dout) : nullptr;
    const LoDTensor* entry = gradients && gradients->Has(i) ? &gradients->entries[i] : nullptr;
    if (ctx.Wants(dx)) ctx.Find(dx)->Set(Completed(ctx, entry, ctx.Input<LoDTensor>(x)));
    if (entry != nullptr && ctx.Wants(rest)) ctx.Output<TensorArray>(rest)->Grow(i) = {};
  }
};

void WriteGradient(GradientMaker& g) {
  g.Add({"write_to_array_grad",
         {{"X", g.Input("X")}, {"I", g.Input("I")}, {"Out@GRAD", g.OutputGradient("Out")}},
         {{"X@GRAD", g.InputGradient("X")}, {"Rest", g.OutputGradient("Out")}}});
}

struct ReadFromArray : EntryOperator {
  using EntryOperator::EntryOperator;
  InputSlot x = Input("X", "The array.", kUnsetIsZero);
  InputSlot like = Input("X_W", "Gives the shape of zeros that stand in for an unwritten entry.",
                         kOptional | kShapeOnly);
  OutputSlot out = Output("Out", "X[I], with its LoD.");
  bool of_gradient = x.size > 0 && ForwardName(arguments()[x.first].name);

  void InferShape(Context& ctx) const override {
    ctx.ExpectIndex(index);
    if (!ctx.Wants(out) || (!ctx.Has(x) && !ctx.Has(like))) return;
    LoDTensor result = ctx.Has(like) ? ctx.Input<LoDTensor>(like) : LoDTensor();
    if (ctx.Has(x)) {
      // Where the ranks differ, the second wins: only a gradient is sure to be like X_W.
      const LoDTensor& entry = ctx.Input<TensorArray>(x).prototype;
      result = of_gradient ? EitherOf(entry, result) : EitherOf(result, entry);
    }
    LODFLOW_CHECK(result.dims().rank() > 0, "nothing declares or writes {}", ctx.Name(x));
    ctx.Find(out)->Set(result);
  }

  void Run(Context& ctx) const override {
    const int64_t i = Index(ctx);
    LODFLOW_CHECK(i >= 0, "{} is {}, which is negative", ctx.Name(index), i);
    const auto* array = ctx.Has(x) ? &ctx.Input<TensorArray>(x) : nullptr;
    if (array != nullptr && array->Has(i)) {
      ctx.Find(out)->Set(array->entries[i]);
    } else if (ctx.Has(like)) {
      ctx.Find(out)->Set(Completed(ctx, nullptr, ctx.Input<LoDTensor>(like)));
    } else if (array != nullptr && !of_gradient) {
      ctx.Find(out)->Set(array->size() > 0 ? array->Written(i)
                                           : Completed(ctx, nullptr, array->NoRows()));
    }
  }
};

struct ReadFromArrayGrad : EntryOperator {
  using EntryOperator::EntryOperator;
  InputSlot dout = Input("Out@GRAD", "The gradient of the value that was read.");
  OutputSlot dx =
      Output("X@GRAD", "The gradient of the array, to whose entry I it is added.", kUpdated);

  void InferShape(Context& ctx) const override { InferWrite(ctx, dout, dx); }
  void Run(Context& ctx) const override {
    Accumulate(ctx, ctx.Output<TensorArray>(dx)->Grow(Index(ctx)), ctx.Input<LoDTensor>(dout));
  }
};

void ReadGradient(GradientMaker& g) {
  g.Add({"read_from_array_grad",
         {{"I", g.Input("I")}, {"Out@GRAD", g.OutputGradient("Out")}},
         {{"X@GRAD", g.InputAccumulator("X")}}});
}

LODFLOW_OPERATOR(write_to_array, WriteToArray, WriteGradient,
                 "Sets an entry of an array, which grows as needed.");
LODFLOW_GRADIENT(write_to_array, WriteToArrayGrad);
LODFLOW_OPERATOR(read_from_array, ReadFromArray, ReadGradient,
                 "Reads an entry of an array. Without X_W, an empty array gives no rows, and any "
                 "other unwritten entry is an error.");
LODFLOW_GRADIENT(read_from_array, ReadFromArrayGrad);

}  // namespace
}  // namespace lodflow
