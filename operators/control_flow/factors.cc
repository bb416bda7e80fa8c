// A weight's gradient over all the steps of a loop; see compiler/passes/defer_weight_gradients.h.
#include "operators/common/internal.h"

namespace lodflow {
namespace {

struct CollectFactors : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "What the weight multiplied in this step.");
  InputSlot dout = Input("Out@GRAD", "The gradient of that product.");
  OutputSlot factors = Output("Factors", "An array, which gets views of both.", kUpdated);

  void InferShape(Context& ctx) const override { ctx.Output<TensorArray>(factors); }
  void Run(Context& ctx) const override {
    auto& entries = ctx.Output<TensorArray>(factors)->entries;
    entries.push_back(ctx.Input<LoDTensor>(x));
    entries.push_back(ctx.Input<LoDTensor>(dout));
  }
};
LODFLOW_INTERNAL_OPERATOR(collect_factors, CollectFactors, NotDifferentiable,
                          "Keeps one step's share of a weight's gradient for later.");

struct MultiplyFactors : Operator {
  // Steps are joined up to this size, which bounds the memory for copies.
  static constexpr int64_t kMaxJoinedBytes = 64 << 20;

  using Operator::Operator;
  InputSlot y = Input("Y", "The weight.", kShapeOnly);
  InputSlot factors = Input("Factors", "X and Out@GRAD of each step, in turn.", kMayBeUnset);
  OutputSlot dy = Output("Y@GRAD", "The sum of Xᵀ · Out@GRAD. Unset if there was no step.");
  int x_axes = Attr("x_num_col_dims", 1, "As in mul.");
  int y_axes = Attr("y_num_col_dims", 1, "As in mul.");

  void InferShape(Context& ctx) const override {
    if (ctx.building() || ctx.Has(factors)) ctx.ShareShape(y, dy);
  }

  // Every other one of `entries`, one below the other.
  static Tensor Joined(Context& ctx, std::span<const LoDTensor> entries, const Dims& dims) {
    if (entries.size() <= 2) return entries[0].Reshape(dims);
    Tensor joined(entries[0].dtype(), dims);
    std::byte* const begin = joined.Allocate(ctx.device().allocator());
    std::byte* to = begin;
    PooledVector<CopyRange> ranges;
    for (size_t i = 0; i < entries.size(); to += entries[i].bytes(), i += 2) {
      if (entries[i].bytes() > 0) ranges.push_back({to, entries[i].raw_data(), entries[i].bytes()});
    }
    LODFLOW_CHECK(to - begin == joined.bytes(), "the steps do not make up the shape {}", dims);
    if (!ranges.empty()) ctx.device().CopyRanges(ranges);
    return joined;
  }

  void Compute(Context& ctx) const {
    if (!ctx.Has(factors)) return;
    const Dims& dims = ctx.DimsOf(y);
    const int64_t k = dims.Product(0, y_axes);
    const int64_t n = dims.Product(y_axes, dims.rank());
    const int64_t row_bytes = (k + n) * SizeOf(ctx.TypeOf(y));
    std::byte* const total = ctx.WriteBytes(dy);
    std::span<const LoDTensor> left = ctx.Input<TensorArray>(factors).entries;
    for (bool first = true; !left.empty(); first = false) {
      size_t taken = 0;
      int64_t rows = 0;
      for (; taken < left.size(); taken += 2) {
        const int64_t more = left[taken].dims().Product(0, x_axes);
        if (rows > 0 && more > 0 && (rows + more) * row_bytes > kMaxJoinedBytes) break;
        rows += more;
      }
      const Tensor x = Joined(ctx, left.first(taken), {rows, k});
      const Tensor dout = Joined(ctx, left.subspan(1, taken - 1), {rows, n});
      Product product = {x.dtype(), k, n, rows, x.raw_data(), true, dout.raw_data(), false, total};
      product.accumulate = !first;
      ctx.device().Multiply(product);
      left = left.subspan(taken);
    }
  }
};
LODFLOW_INTERNAL_OPERATOR(multiply_factors, MultiplyFactors, NotDifferentiable,
                          "A weight's gradient, from the factors that a loop collected.");

}  // namespace
}  // namespace lodflow
