// The operators of a batch whose rows stay in time-major order; see compiler/loops/time_major.cc.
// Such rows have the LoD of their sequences, although they do not lie as it says.
#include "operators/common/internal.h"
#include "operators/common/row_copies.h"

namespace lodflow {
namespace {

struct JoinSteps : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "[L, N, ...], with no padding.");
  InputSlot sequences = Input("Sequences", "N sequences of L rows.", kShapeOnly);
  OutputSlot out = Output("Out", "A view of X as [L × N, ...], with the LoD of Sequences.");

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    const LoD& lod = ctx.LoDOf(sequences);
    for (int64_t i = 0; !ctx.building() && i < std::ssize(lod.last()); ++i) {
      LODFLOW_CHECK(lod.last()[i] == i * dims[0] && std::ssize(lod.last()) == dims[1] + 1,
                    "{} has the shape {}, which the LoD {} does not fill", ctx.Name(x), dims, lod);
    }
    const Dims rows(std::span(dims.begin() + 1, dims.end()));
    ctx.SetShape(out, ctx.TypeOf(x), rows.With(0, ctx.AtRunTime(lod.NumRows())));
    ctx.SetLoD(out, lod);
  }

  void Compute(Context& ctx) const { ctx.Share(ctx.Input<Tensor>(x), out); }
};

struct PartSteps : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "[L × N, ...].");
  InputSlot like = Input("Like", "[L, N, ...].", kShapeOnly);
  OutputSlot out = Output("Out", "A view of X as [L, N, ...].");

  void InferShape(Context& ctx) const override {
    Dims dims(std::span(ctx.DimsOf(like).begin(), 2));
    const Dims& rows = ctx.DimsOf(x);
    LODFLOW_CHECK(MayEqual(rows[0], dims.Product()), "{} has {} rows, which do not fill {}",
                  ctx.Name(x), rows[0], dims);
    for (int axis = 1; axis < rows.rank(); ++axis) dims.push_back(rows[axis]);
    ctx.SetShape(out, ctx.TypeOf(x), dims);
  }

  void Compute(Context& ctx) const { ctx.Share(ctx.Input<Tensor>(x), out); }
};

void StepsViewGradient(GradientMaker& g) {
  g.Add({BuiltInType("reshape_grad"),
         {{"X", g.Input("X")}, {"Out@GRAD", g.OutputGradient("Out")}},
         {{"X@GRAD", g.InputGradient("X")}}});
}

LODFLOW_INTERNAL_OPERATOR(join_steps, JoinSteps, StepsViewGradient, "Makes one axis of two.");
LODFLOW_INTERNAL_OPERATOR(part_steps, PartSteps, StepsViewGradient, "The inverse.");

struct EveryStep : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "A row for each sequence.");
  InputSlot like = Input("Y", "Sequences of one length.", kShapeOnly);
  OutputSlot out = Output("Out", "All of X for each step, with Y's LoD.");

  void InferShape(Context& ctx) const override {
    const LoD& lod = ctx.LoDOf(like);
    const int64_t count = ctx.AtRunTime(std::ssize(lod.last()) - 1);
    LODFLOW_CHECK(MayEqual(ctx.DimsOf(x)[0], count), "{} has {} rows, but there are {} sequences",
                  ctx.Name(x), ctx.DimsOf(x)[0], count);
    ctx.SetShape(out, ctx.TypeOf(x), ctx.DimsOf(x).With(0, ctx.AtRunTime(lod.NumRows())));
    ctx.SetLoD(out, lod);
  }

  void Compute(Context& ctx) const {
    const auto& in = ctx.Input<Tensor>(x);
    std::byte* to = ctx.WriteBytes(out);
    RowCopies copies(in.row_bytes());
    for (int64_t row = 0; row < ctx.Output<Tensor>(out)->dims()[0]; row += in.dims()[0])
      copies.Append(to, in.raw_data(), {0, in.dims()[0]});
    copies.Run(ctx.device());
  }
};

struct EveryStepGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.", kShapeOnly);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "Its sum over the steps.", kOptional);

  void InferShape(Context& ctx) const override { ctx.ShareShape(x, dx); }

  void Compute(Context& ctx) const {
    const int64_t each = ctx.Input<Tensor>(x).numel();
    const int64_t all = ctx.Input<Tensor>(dout).numel();
    if (all == 0) return void(ctx.WriteZeroBytes(dx));
    ctx.device().SumAxis(ctx.TypeOf(x), ctx.ReadBytes(dout), {1, all / each, each}, 1,
                         ctx.WriteBytes(dx));
  }
};

LODFLOW_INTERNAL_OPERATOR(every_step, EveryStep, PlainGradient, "Repeats a static input.");
LODFLOW_INTERNAL_OPERATOR(every_step_grad, EveryStepGrad, NotDifferentiable, "Its gradient.");

}  // namespace
}  // namespace lodflow
