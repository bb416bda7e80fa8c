#include "framework/registry.h"
#include "operators/common/axes.h"
#include "operators/math/broadcast.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

// Matrices, one for each index of some leading axes.
template <class T>
struct Matrices {
  const T* data;
  Dims batch;
  bool transposed;
  const Buffer* weights = nullptr;

  Matrices Transposed() const { return {data, batch, !transposed, weights}; }
};

// c[batch, m, n] = a · b. The last axes of the batch make one strided product, for as long as each
// operand is stretched on all of them or on none. Any axes before those are a loop.
template <class T>
void MultiplyAll(DeviceContext& device, const Dims& batch, int64_t m, int64_t n, int64_t k,
                 const Matrices<T>& a, const Matrices<T>& b, T* c) {
  const int rank = batch.rank();
  const auto is_uniform = [&](const Dims& own, int from) {
    return own.Product(from, rank) == 1 || own.Product(from, rank) == batch.Product(from, rank);
  };
  int from = 0;
  while (!is_uniform(a.batch, from) || !is_uniform(b.batch, from)) ++from;
  const int64_t run = batch.Product(from, rank);
  const Broadcast of_a(a.batch, batch);
  const Broadcast of_b(b.batch, batch);
  for (int64_t i = 0; i < batch.Product(); i += run) {
    Product product = {kTypeOf<T>,
                       m,
                       n,
                       k,
                       a.data + of_a.Source(i) * m * k,
                       a.transposed,
                       b.data + of_b.Source(i) * k * n,
                       b.transposed,
                       c + i * m * n,
                       b.batch.Product() == 1 ? b.weights : nullptr};
    product.batch = {run, a.batch.Product(from, rank) == 1 ? 0 : m * k,
                     b.batch.Product(from, rank) == 1 ? 0 : k * n, m * n};
    device.Multiply(product);
  }
}

template <class T>
void ScaleInPlace(DeviceContext& device, T* values, int64_t count, T factor) {
  if (factor == 1) return;
  ForEach(
      device, count, LODFLOW_LAMBDA(int64_t i) { values[i] *= factor; });
}

struct Layout {
  Alignment batch;
  int64_t m, n, k;
  bool transpose_x, transpose_y;
  Dims out;
};

template <bool kV2>
struct MatmulBase : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Matrices on the last two axes, or a vector, which is a row.");
  InputSlot y = Input("Y", "Likewise; a vector is a column. The leading axes broadcast.");
  bool transpose_x = Attr(kV2 ? "trans_x" : "transpose_X", false, "Whether to transpose X first.");
  bool transpose_y = Attr(kV2 ? "trans_y" : "transpose_Y", false, "Whether to transpose Y first.");
  double alpha = kV2 ? 1 : Attr("alpha", 1.0, "A factor for the result.");

  static Dims LeadingAxes(const Dims& dims, int rank) {
    Dims leading;
    for (int axis = dims.rank() - 2 - rank; axis < dims.rank() - 2; ++axis) {
      leading.push_back(axis >= 0 ? dims[axis] : 1);
    }
    return leading;
  }

  Layout Measure(Context& ctx) const {
    ctx.ExpectType(y, ctx.TypeOf(x));
    const bool x_is_vector = ctx.DimsOf(x).rank() == 1;
    const bool y_is_vector = ctx.DimsOf(y).rank() == 1;
    const Dims a = x_is_vector ? WithNewAxis(ctx.DimsOf(x), 0, 1) : ctx.DimsOf(x);
    const Dims b = y_is_vector ? WithNewAxis(ctx.DimsOf(y), 1, 1) : ctx.DimsOf(y);
    // Only the older operator can transpose a vector.
    const bool ta = transpose_x && !(kV2 && x_is_vector);
    const bool tb = transpose_y && !(kV2 && y_is_vector);
    const int leading = std::max(a.rank(), b.rank()) - 2;
    Layout layout = {Align(LeadingAxes(a, leading), LeadingAxes(b, leading), -1),
                     a[a.Axis(ta ? -1 : -2)],
                     b[b.Axis(tb ? -2 : -1)],
                     a[a.Axis(ta ? -2 : -1)],
                     ta,
                     tb};
    const int64_t rows = b[b.Axis(tb ? -1 : -2)];
    LODFLOW_CHECK(MayEqual(layout.k, rows), "X has {} columns but Y has {} rows", layout.k, rows);
    layout.out = layout.batch.out;
    if (!x_is_vector || ta) layout.out.push_back(layout.m);
    if (!y_is_vector || tb) layout.out.push_back(layout.n);
    if (layout.out.rank() == 0) layout.out = {1};
    return layout;
  }

  // Matrices that all meet the same Y are one tall matrix.
  Layout Merged(Context& ctx) const {
    Layout layout = Measure(ctx);
    if (layout.transpose_x || layout.batch.y.Product() != 1) return layout;
    layout.m *= layout.batch.out.Product();
    layout.batch = {};
    return layout;
  }

  template <class T>
  Matrices<T> Left(Context& ctx, const Layout& layout) const {
    return {ctx.Read<T>(x), layout.batch.x, layout.transpose_x};
  }
  template <class T>
  Matrices<T> Right(Context& ctx, const Layout& layout) const {
    return {ctx.Read<T>(y), layout.batch.y, layout.transpose_y, &ctx.Input<Tensor>(y).buffer()};
  }
};

template <bool kV2>
struct Matmul : MatmulBase<kV2> {
  using MatmulBase<kV2>::MatmulBase, MatmulBase<kV2>::x, MatmulBase<kV2>::y;
  OutputSlot out = this->Output("Out", "The products, with X's LoD if they keep X's axis 0.");

  // Either all of X meets one matrix Y, or each matrix of X meets its own.
  Independence Independent(Context& ctx) const override {
    const int rank = ctx.DimsOf(x).rank();
    if (ctx.DimsOf(y).rank() == 2) return RowWise({x}).If(rank >= (this->transpose_x ? 3 : 2));
    return RowWise({x, y}).If(rank > 2 && ctx.DimsOf(y).rank() == rank);
  }

  void InferShape(Context& ctx) const override {
    const int rank = ctx.DimsOf(x).rank();
    // Rows are paired if they are the matrices of a batch, or the terms of the sums.
    const bool sums_rows = this->transpose_x == (rank == 2) && !this->transpose_y;
    if (rank == ctx.DimsOf(y).rank() && (rank > 2 || sums_rows)) ctx.ExpectAligned(y, x);
    const Layout layout = this->Measure(ctx);
    ctx.SetShape(out, ctx.TypeOf(x), layout.out);
    if (rank >= ctx.DimsOf(y).rank() && rank >= (layout.transpose_x ? 3 : 2)) ctx.ShareLoD(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Layout layout = this->Merged(ctx);
    T* result = ctx.Write<T>(out);
    MultiplyAll(ctx.device(), layout.batch.out, layout.m, layout.n, layout.k,
                this->template Left<T>(ctx, layout), this->template Right<T>(ctx, layout), result);
    ScaleInPlace<T>(ctx.device(), result, layout.out.Product(), this->alpha);
  }
};

// For c = a · b: da = dc · bᵀ and db = aᵀ · dc.
template <bool kV2>
struct MatmulGrad : MatmulBase<kV2> {
  using MatmulBase<kV2>::MatmulBase, MatmulBase<kV2>::x, MatmulBase<kV2>::y;
  InputSlot dout = this->Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = this->Output("X@GRAD", "The gradient of X.", kOptional);
  OutputSlot dy = this->Output("Y@GRAD", "The gradient of Y.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(x), this->Measure(ctx).out);
    ctx.ShareShape(x, dx);
    ctx.ShareShape(y, dy);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Layout layout = this->Merged(ctx);
    const Matrices<T> a = this->template Left<T>(ctx, layout);
    const Matrices<T> b = this->template Right<T>(ctx, layout);
    const Matrices<T> dc = {ctx.Read<T>(dout), layout.batch.out, false};
    const Dims& batch = dc.batch;
    Differentiate(ctx, batch, layout.m, layout.k, layout.n, dc, b.Transposed(), a, dx);
    Differentiate(ctx, batch, layout.k, layout.n, layout.m, a.Transposed(), dc, b, dy);
  }

  // Writes left · right, [m, n], in the form in which `operand` is stored.
  template <class T>
  void Differentiate(Context& ctx, const Dims& batch, int64_t m, int64_t n, int64_t k,
                     const Matrices<T>& left, const Matrices<T>& right, const Matrices<T>& operand,
                     OutputSlot slot) const {
    if (!ctx.Wants(slot)) return;
    DeviceContext& device = ctx.device();
    T* result = ctx.Write<T>(slot);
    const bool stretched = operand.batch != batch;
    Tensor full(kTypeOf<T>, WithNewAxis(batch, -1, m * n));
    T* each = stretched ? reinterpret_cast<T*>(full.Allocate(device.allocator())) : result;
    if (operand.transposed) {
      MultiplyAll(device, batch, n, m, k, right.Transposed(), left.Transposed(), each);
    } else {
      MultiplyAll(device, batch, m, n, k, left, right, each);
    }
    if (stretched) {
      Broadcast(WithNewAxis(operand.batch, -1, m * n), full.dims()).SumBack(device, full, result);
    }
    ScaleInPlace<T>(device, result, ctx.Output<Tensor>(slot)->numel(), this->alpha);
  }
};

LODFLOW_DIFFERENTIABLE(matmul, Matmul<false>, MatmulGrad<false>,
                       "Matrix products, times a constant.");
LODFLOW_DIFFERENTIABLE(matmul_v2, Matmul<true>, MatmulGrad<true>, "Matrix products, as in NumPy.");

}  // namespace
}  // namespace lodflow
