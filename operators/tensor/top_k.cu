#include "framework/registry.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

template <class T>
struct Candidate {
  T value;
  int64_t index;  // -1 for none.

  // A total order: NaN, then larger values, then earlier positions.
  LODFLOW_DEVICE bool Before(const Candidate& other) const {
    if (index < 0 || other.index < 0) return other.index < 0;
    const bool nan = value != value;
    if (nan != (other.value != other.value)) return nan;
    return nan || value == other.value ? index < other.index : value > other.value;
  }
};

struct TopK : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Any tensor.");
  OutputSlot out = Output("Out", "The k largest values on the last axis, largest first.");
  OutputSlot indices =
      Output("Indices", "Their int64 positions. Ties go to the earlier.", kOptional);
  int64_t k = Attr("k", int64_t{1}, "How many to keep.");

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    LODFLOW_CHECK(k >= 1 && (k <= dims.back() || dims.back() == kUnknown),
                  "k is {}, but the last axis has {} elements", k, dims.back());
    ctx.SetShape(out, ctx.TypeOf(x), dims.With(dims.rank() - 1, k));
    ctx.SetShape(indices, DataType::kInt64, dims.With(dims.rank() - 1, k));
    ctx.ShareLoD(x, out);
    ctx.ShareLoD(x, indices);
  }

  // Each of k passes finds the best candidate after the one that the last pass found.
  template <class T>
  void Compute(Context& ctx) const {
    const int64_t n = ctx.DimsOf(x).back();
    const int64_t kept = k;
    const T* in = ctx.Read<T>(x);
    T* values = ctx.Write<T>(out);
    int64_t* positions = ctx.Write<int64_t>(indices);
    ForEachRow(
        ctx.device(), ctx.Input<Tensor>(x).numel() / n, n * k * 4,
        LODFLOW_LAMBDA(int64_t row, Team team) {
          using Entry = Candidate<T>;
          const auto better = [](Entry a, Entry b) { return a.Before(b) ? a : b; };
          Entry last = {};
          for (int64_t rank = 0; rank < kept; ++rank) {
            Entry best = {T(0), -1};
            for (int64_t j = team.lane; j < n; j += Team::kSize) {
              const Entry entry = {in[row * n + j], j};
              if (rank == 0 || last.Before(entry)) best = better(entry, best);
            }
            last = team.Reduce(best, better);
            if (team.lane != 0) continue;
            values[row * kept + rank] = last.value;
            if (positions != nullptr) positions[row * kept + rank] = last.index;
          }
        });
  }
};

struct TopKGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.", kShapeOnly);
  InputSlot indices = Input("Indices", "From the forward operator.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.", kOptional);

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    ctx.ExpectShape(dout, ctx.TypeOf(x), dims.With(dims.rank() - 1, kUnknown));
    ctx.ExpectShape(indices, DataType::kInt64, ctx.DimsOf(dout));
    ctx.ShareShape(x, dx);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t n = ctx.DimsOf(x).back();
    const int64_t k = ctx.DimsOf(dout).back();
    const int64_t* positions = ctx.Read<int64_t>(indices);
    const T* kept = ctx.Read<T>(dout);
    T* result = ctx.Write<T>(dx);
    const T zero = 0;
    ctx.device().Fill(kTypeOf<T>, result, ctx.Input<Tensor>(x).numel(), &zero);
    const FaultReporter faults = ctx.Faults("index {0} is outside an axis of size {1}");
    ForEachRow(
        ctx.device(), k > 0 ? ctx.Input<Tensor>(dout).numel() / k : 0, k,
        LODFLOW_LAMBDA(int64_t row, Team team) {
          for (int64_t i = row * k + team.lane; i < (row + 1) * k; i += Team::kSize) {
            if (faults.InRange(positions[i], n)) result[row * n + positions[i]] = kept[i];
          }
        });
  }
};

LODFLOW_OPERATOR(top_k, TopK, PlainGradient,
                 "The largest values of each row. Both results keep the LoD.");
LODFLOW_KERNELS(top_k, TopK, LODFLOW_NUMBER_TYPES);
LODFLOW_OPERATOR(top_k_grad, TopKGrad, NotDifferentiable, "The gradient of top_k.");
LODFLOW_KERNELS(top_k_grad, TopKGrad, float, double);

}  // namespace
}  // namespace lodflow
