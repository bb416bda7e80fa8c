// Operators that tell a size, on the host, where control flow can read it without waiting.
#include "framework/registry.h"

namespace lodflow {
namespace {

template <class Query>
struct Size : Operator {
  using Held = typename Query::Held;
  using Result = decltype(Query::Of(Held()));

  using Operator::Operator;
  InputSlot x = Input(Query::kSlot, "The variable to measure.", kShapeOnly);
  OutputSlot out = Output("Out", "A scalar on the host.");

  bool RunsOnHost() const override { return true; }

  void InferShape(Context& ctx) const override {
    ctx.Input<Held>(x);
    ctx.SetShape(out, kTypeOf<Result>, {1});
  }

  void Compute(Context& ctx) const { *ctx.Write<Result>(out) = Query::Of(ctx.Input<Held>(x)); }
};

struct MaxSequenceLen {
  using Held = RankTable;
  static constexpr std::string_view kSlot = "RankTable";
  static int64_t Of(const RankTable& table) { return table.MaxLength(); }
};
LODFLOW_OPERATOR(max_sequence_len, Size<MaxSequenceLen>, NoGradient,
                 "The length of the longest sequence in a rank table, or 0 if it has none.");

struct ArrayLength {
  using Held = TensorArray;
  static constexpr std::string_view kSlot = "X";
  static int64_t Of(const TensorArray& array) { return array.size(); }
};
LODFLOW_OPERATOR(lod_array_length, Size<ArrayLength>, NoGradient,
                 "The number of entries in an array.");

struct IsEmpty {
  using Held = Tensor;
  static constexpr std::string_view kSlot = "X";
  static bool Of(const Tensor& tensor) { return tensor.numel() == 0; }
};
LODFLOW_OPERATOR(is_empty, Size<IsEmpty>, NoGradient, "Whether a tensor has no elements.");

}  // namespace
}  // namespace lodflow
