#include "framework/registry.h"
#include "operators/common/indices.h"
#include "operators/common/paddle2.h"
#include "operators/tensor/convert.h"

namespace lodflow {
namespace {

// Version 1 replaces the last axis of Ids, which must have size 1. Version 2 appends an axis.
template <bool kAppends>
struct LookupBase : Operator {
  LookupBase(const OpDesc* desc, unsigned flags)
      : Operator(desc), table(Input("W", "The table, [height, width].", flags)) {}
  InputSlot table;
  InputSlot ids = Input(
      "Ids", kAppends ? "int32 or int64 row numbers." : "int32 or int64 row numbers, [..., 1].");
  int64_t padding_idx = Attr("padding_idx", int64_t{-1}, "An id that gives zeros; -1 for none.");
  bool is_sparse =
      Attr("is_sparse", false, "Whether W's gradient holds only the rows that were read.");
  MaybeScalar scalar = kAppends ? MaybeScalar(*this, "Ids") : MaybeScalar();

  Dims OutDims(Context& ctx) const {
    ctx.ExpectShape(table, ctx.TypeOf(table), {kUnknown, kUnknown});
    Indices::Check(ctx, ids);
    Dims dims = scalar.AxesOf(ctx.DimsOf(ids));
    if (kAppends) dims.push_back(1);
    if (!kAppends) ctx.ExpectShape(ids, ctx.TypeOf(ids), dims.With(dims.rank() - 1, 1));
    return dims.With(dims.rank() - 1, ctx.DimsOf(table)[1]);
  }
};

template <bool kAppends>
struct Lookup : LookupBase<kAppends> {
  explicit Lookup(const OpDesc* desc) : LookupBase<kAppends>(desc, 0) {}
  OutputSlot out = this->Output("Out", "The rows, with the LoD of Ids.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({this->ids}); }
  InputSlot SparseInput() const override { return this->table; }

  void InferShape(Context& ctx) const override {
    ctx.SetShape(out, ctx.TypeOf(this->table), this->OutDims(ctx));
    ctx.ShareLoD(this->ids, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t height = ctx.DimsOf(this->table)[0];
    const int64_t width = ctx.DimsOf(this->table)[1];
    const int64_t padding = this->padding_idx;
    const Indices wanted(ctx, this->ids);
    const T* rows = ctx.Read<T>(this->table);
    T* result = ctx.Write<T>(out);
    const FaultReporter faults = ctx.Faults("id {0} is outside the table, whose height is {1}");
    ForEachRow(
        ctx.device(), ctx.Input<Tensor>(this->ids).numel(), width,
        LODFLOW_LAMBDA(int64_t i, Team team) {
          const int64_t id = wanted[i];
          const bool found = (padding == -1 || id != padding) && faults.InRange(id, height);
          for (int64_t j = team.lane; j < width; j += Team::kSize) {
            result[i * width + j] = found ? rows[id * width + j] : T(0);
          }
        });
  }
};

Tensor AsInt64(DeviceContext& device, const Tensor& ids) {
  if (ids.dtype() == DataType::kInt64) return ids;
  Tensor wide(DataType::kInt64, ids.dims());
  auto* to = reinterpret_cast<int64_t*>(wide.Allocate(device.allocator()));
  ConvertAll(device, ids.data<int32_t>(), to, ids.numel());
  return wide;
}

template <bool kAppends>
struct LookupGrad : LookupBase<kAppends> {
  explicit LookupGrad(const OpDesc* desc) : LookupBase<kAppends>(desc, kShapeOnly) {}
  InputSlot dout = this->Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dtable = this->Output("W@GRAD", "The gradient of W.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectShape(dout, ctx.TypeOf(this->table), this->OutDims(ctx));
    ctx.ShareShape(this->table, dtable);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(this->table);
    const Tensor wanted = AsInt64(ctx.device(), ctx.Input<Tensor>(this->ids));
    const auto& rows = ctx.Input<Tensor>(dout);
    if (this->is_sparse) {
      return ctx.Find(dtable)->Set(
          SelectedRows::Merged(ctx.device(), wanted, rows, dims, this->padding_idx));
    }
    ctx.device().AddRows({rows.dtype(), wanted.data<int64_t>(), rows.raw_data(), wanted.numel(),
                          dims[1], dims[0], this->padding_idx},
                         ctx.WriteZeroBytes(dtable));
  }
};

LODFLOW_DIFFERENTIABLE(lookup_table, Lookup<false>, LookupGrad<false>,
                       "Replaces each id by its row of a table: [T, 1] gives [T, width].");

LODFLOW_DIFFERENTIABLE(lookup_table_v2, Lookup<true>, LookupGrad<true>,
                       "Like lookup_table, but appends an axis: [T] gives [T, width].");

}  // namespace
}  // namespace lodflow
