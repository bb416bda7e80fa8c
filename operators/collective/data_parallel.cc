// The operators that only compiler/distributed/data_parallel.h emits.
#include <algorithm>

#include "operators/collective/exchanges.h"
#include "operators/common/internal.h"

namespace lodflow {
namespace {

struct CountTerms : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "This rank's rows.", kShapeOnly);
  InputSlot sums = Input("Sums", "X, summed along its first axis and maybe others.", kShapeOnly);
  OutputSlot out = Output("Out", "How many terms each sum has on all ranks together.");

  void InferShape(Context& ctx) const override { ctx.SetShape(out, ctx.TypeOf(x), {1}); }

  void Run(Context& ctx) const override {
    InferShape(ctx);
    const int64_t terms = RowOffsets(ctx.Input<Tensor>(x).numel()).back() /
                          std::max<int64_t>(ctx.Input<Tensor>(sums).numel(), 1);
    VisitAmong<float, double>(ctx.TypeOf(x), [&]<class T>(T) {
      const auto value = static_cast<T>(terms);
      ctx.device().Fill(kTypeOf<T>, ctx.WriteBytes(out), 1, &value);
    });
  }
};
LODFLOW_INTERNAL_OPERATOR(count_terms, CountTerms, NoGradient, "The divisor of a mean over ranks.");

struct StartSums : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Tensors of one type.", kList);
  OutputSlot bucket = Output("Bucket", "All their elements, which only @finish_sums may read.");

  void InferShape(Context& ctx) const override {
    int64_t count = 0;
    for (int i = 0; i < x.size; ++i) {
      ExpectSummable(ctx, x[i]);
      count += ctx.Input<Tensor>(x[i]).numel();
    }
    ctx.SetShape(bucket, ctx.TypeOf(x[0]), {ctx.AtRunTime(count)});
  }

  void Run(Context& ctx) const override {
    InferShape(ctx);
    std::byte* to = ctx.WriteBytes(bucket);
    PooledVector<LoDTensor> parts;
    PooledVector<CopyRange> copies;
    for (int i = 0; i < x.size; ++i) {
      const Tensor& part = parts.emplace_back(ctx.OnDevice(ctx.Input<LoDTensor>(x[i])));
      copies.push_back({to, part.raw_data(), part.bytes()});
      to += part.bytes();
    }
    DeviceContext& device = ctx.device();
    device.CopyRanges(copies);
    const Tensor& all = *ctx.Output<Tensor>(bucket);
    ProcessGroup::Get().On(device).StartSum(device, all.dtype(), all.buffer(), all.numel());
  }
};
LODFLOW_INTERNAL_OPERATOR(start_sums, StartSums, NotDifferentiable,
                          "Begins to sum tensors over all ranks, while the run goes on.");

struct FinishSums : Operator {
  using Operator::Operator;
  InputSlot bucket = Input("Bucket", "From @start_sums.");
  InputSlot x = Input("X", "The tensors that went into it.", kList | kShapeOnly);
  OutputSlot out = Output("Out", "Their sums, as views of the bucket.", kList);

  void InferShape(Context& ctx) const override { ctx.ShareShapes(x, out); }

  void Run(Context& ctx) const override {
    InferShape(ctx);
    ProcessGroup::Get().On(ctx.device()).FinishSums(ctx.device());
    int64_t begin = 0;
    for (int i = 0; i < x.size; ++i) {
      const int64_t end = begin + ctx.Input<Tensor>(x[i]).numel();
      ctx.Share(ctx.Input<Tensor>(bucket).Slice(begin, end), out[i]);
      begin = end;
    }
  }
};
LODFLOW_INTERNAL_OPERATOR(finish_sums, FinishSums, NotDifferentiable, "Waits for @start_sums.");

// Only a run tells which form a gradient has, and it is unset on a rank whose loop took no step.
struct SumTableGradient : Operator {
  using Operator::Operator;
  InputSlot table = Input("Table", "An embedding table.", kShapeOnly);
  InputSlot gradient = Input("Gradient", "This rank's.", kSparse | kMayBeUnset);
  OutputSlot out = Output("Out", "The sum over all ranks: sparse, unless one of them is dense.");

  enum Form : int8_t { kUnset, kRows, kDense };

  void InferShape(Context& ctx) const override { ctx.ShareShape(table, out); }

  void Run(Context& ctx) const override {
    const Variable& mine = *ctx.Find(gradient);
    const Form form = mine.Holds<Tensor>() ? kDense : mine.IsSet() ? kRows : kUnset;
    const int64_t fullest =
        std::ranges::max(ProcessGroup::Get().Exchange(ProcessGroup::Numbers{form}))[0];
    if (fullest == kUnset) return;
    if (form == kDense) return ctx.Find(out)->Set(SumOverRanks(ctx, mine.Get<LoDTensor>()));

    const SelectedRows rows = form == kRows ? RowsOnDevice(ctx) : NoRows(ctx);
    if (fullest == kDense)
      return ctx.Find(out)->Set(SumOverRanks(ctx, LoDTensor(rows.ToDense(ctx.device()))));
    const ProcessGroup::Numbers offsets = RowOffsets(rows.ids.numel());
    const Tensor ids = GatherRows(ctx, rows.ids, offsets);
    const Tensor values = GatherRows(ctx, rows.values, offsets);
    ctx.Find(out)->Set(SelectedRows::Merged(ctx.device(), ids, values, rows.dims()));
  }

  SelectedRows RowsOnDevice(Context& ctx) const {
    const auto& rows = ctx.Input<SelectedRows>(gradient);
    return {ctx.OnDevice(LoDTensor(rows.ids)), ctx.OnDevice(LoDTensor(rows.values)), rows.height};
  }

  SelectedRows NoRows(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(table);
    SelectedRows none = {Tensor(DataType::kInt64, {0}), Tensor(ctx.TypeOf(table), dims.With(0, 0)),
                         dims[0]};
    none.ids.Allocate(ctx.device().allocator());
    none.values.Allocate(ctx.device().allocator());
    return none;
  }
};
LODFLOW_INTERNAL_OPERATOR(sum_table_gradient, SumTableGradient, NotDifferentiable,
                          "Sums the gradient of a table over all ranks, by exchanging its rows.");

}  // namespace
}  // namespace lodflow
