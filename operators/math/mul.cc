#include "operators/common/internal.h"
#include "operators/common/pair_member.h"
#include "platform/rounded_operands.h"

namespace lodflow {
namespace {

struct MulBase : PairMember {
  MulBase(Operator& op, std::string_view suffix, unsigned flags = 0)
      : PairMember(op, suffix), x(Input("X", "The left operand.", flags)) {}
  InputSlot x;
  InputSlot y = Input("Y", "The right operand, usually the weights.");
  int x_axes = Attr("x_num_col_dims", 1, "How many leading axes of X are flattened into its rows.");
  int y_axes = Attr("y_num_col_dims", 1, "The same for Y.");

  struct Sizes {
    int64_t m, n, k;
  };
  Sizes SizesOf(Context& ctx) const {
    const Dims& a = ctx.DimsOf(x);
    const Dims& b = ctx.DimsOf(y);
    return {a.Product(0, x_axes), b.Product(y_axes, b.rank()), b.Product(0, y_axes)};
  }

  Dims OutDims(Context& ctx) const {
    const Dims& a = ctx.DimsOf(x);
    const Dims& b = ctx.DimsOf(y);
    ctx.ExpectType(y, ctx.TypeOf(x));
    LODFLOW_CHECK(x_axes > 0 && x_axes < a.rank() && y_axes > 0 && y_axes < b.rank(),
                  "x_num_col_dims {} and y_num_col_dims {} must split each shape in two", x_axes,
                  y_axes);
    const int64_t columns = a.Product(x_axes, a.rank());
    const int64_t rows = b.Product(0, y_axes);
    LODFLOW_CHECK(MayEqual(columns, rows), "X has {} columns but Y has {} rows", columns, rows);
    Dims dims(std::span(a.begin(), x_axes));
    for (int axis = y_axes; axis < b.rank(); ++axis) dims.push_back(b[axis]);
    return dims;
  }
};

struct Mul : MulBase {
  using MulBase::MulBase;
  OutputSlot out = Output("Out", "X's leading axes and then Y's trailing ones, with X's LoD.");

  Independence Independent(Context& /*ctx*/) const { return RowWise({x}); }

  void InferShape(Context& ctx) const { ctx.ShareShape(x, out, OutDims(ctx)); }

  void Compute(Context& ctx) const {
    const auto [m, n, k] = SizesOf(ctx);
    ctx.device().Multiply({ctx.TypeOf(x), m, n, k, ctx.ReadBytes(x), false, ctx.ReadBytes(y), false,
                           ctx.WriteBytes(out), &ctx.Input<Tensor>(y).buffer()});
  }
};

// Xᵀ · a gradient, with neither that nor a result yet.
Product WeightGradientOf(DataType type, int64_t rows, int64_t depth, int64_t width, const void* x) {
  return {type, depth, width, rows, x, true};
}

struct SaveOperand : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The rows of a mul, along its last axis.");
  InputSlot y = Input("Y", "Its weights.", kShapeOnly);
  OutputSlot out = Output("Out", "X, or the bytes of the copy that the weights' gradient takes.");

  Product GemmOf(Context& ctx, const void* rows) const {
    const Dims &a = ctx.DimsOf(x), &b = ctx.DimsOf(y);
    return WeightGradientOf(ctx.TypeOf(x), a.Product(0, a.rank() - 1), a.back(),
                            b.Product(1, b.rank()), rows);
  }

  void InferShape(Context& ctx) const override {
    const bool on_gpu = !ctx.building() && !ctx.Input<Tensor>(x).place().is_host();
    const int64_t bytes =
        on_gpu ? RoundedOperands::Of(ctx.device())->BytesOfCopy(GemmOf(ctx, nullptr)) : 0;
    bytes > 0 ? ctx.SetShape(out, DataType::kUInt8, {bytes}) : ctx.ShareDim(x, out);
  }

  void Compute(Context& ctx) const {
    if (ctx.Output<Tensor>(out)->dtype() == ctx.TypeOf(x))
      return ctx.Share(ctx.Input<Tensor>(x), out);
    RoundedOperands::Of(ctx.device())
        ->WriteCopy(GemmOf(ctx, ctx.ReadBytes(x)), ctx.WriteBytes(out));
  }
};

template <bool kSaved>
struct MulGrad : MulBase {
  MulGrad(Operator& op, std::string_view suffix) : MulBase(op, suffix, kSaved ? kShapeOnly : 0U) {}
  InputSlot saved = kSaved ? Input("Saved", "From @save_operand.") : x;
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "Out@GRAD · Yᵀ.", kOptional);
  OutputSlot dy = Output("Y@GRAD", "Xᵀ · Out@GRAD.", kOptional);

  void InferShape(Context& ctx) const {
    ctx.ExpectShape(dout, ctx.TypeOf(x), OutDims(ctx));
    ctx.ShareShape(x, dx);
    ctx.ShareShape(y, dy);
  }

  void Compute(Context& ctx) const {
    const auto [m, n, k] = SizesOf(ctx);
    const DataType type = ctx.TypeOf(x);
    if (ctx.Wants(dx)) {
      ctx.device().Multiply({type, m, k, n, ctx.ReadBytes(dout), false, ctx.ReadBytes(y), true,
                             ctx.WriteBytes(dx), &ctx.Input<Tensor>(y).buffer()});
    }
    if (!ctx.Wants(dy)) return;
    Product gemm = WeightGradientOf(type, m, k, n, ctx.ReadBytes(saved));
    gemm.b = ctx.ReadBytes(dout);
    gemm.c = ctx.WriteBytes(dy);
    if (ctx.TypeOf(saved) == type) return ctx.device().Multiply(gemm);
    RoundedOperands::Of(ctx.device())->MultiplyCopy(gemm);
  }
};

LODFLOW_OPERATOR(mul, SingleGemm<Mul>, PlainGradient,
                 "The matrix product X · Y, with each operand flattened to a matrix.");
LODFLOW_GRADIENT(mul, SingleGemm<MulGrad<false>>);
LODFLOW_INTERNAL_OPERATOR(mul_pair, GemmPair<Mul>, NotDifferentiable, "Two of mul.");
LODFLOW_INTERNAL_OPERATOR(mul_grad_pair, GemmPair<MulGrad<false>>, NotDifferentiable,
                          "Two gradients.");
LODFLOW_INTERNAL_OPERATOR(save_operand, SaveOperand, NotDifferentiable, "Rounds X for a gradient.");
LODFLOW_INTERNAL_OPERATOR(saved_mul_grad, SingleGemm<MulGrad<true>>, NotDifferentiable,
                          "As mul_grad, with what that saved.");
LODFLOW_INTERNAL_OPERATOR(saved_mul_grad_pair, GemmPair<MulGrad<true>>, NotDifferentiable,
                          "Two of those.");

}  // namespace
}  // namespace lodflow
