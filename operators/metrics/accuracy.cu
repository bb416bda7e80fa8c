#include "framework/registry.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct Accuracy : Operator {
  using Operator::Operator;
  InputSlot indices = Input("Indices", "The guesses, int64 [rows, k], from top_k.");
  InputSlot label = Input("Label", "int64 [rows, 1].");
  InputSlot values = Input("Out", "top_k's values, which are not read.", kOptional | kShapeOnly);
  OutputSlot accuracy = Output("Accuracy", "A float32 scalar; 0 if there are no rows.", kOptional);
  OutputSlot correct = Output("Correct", "The number of right rows, int32.", kOptional);
  OutputSlot total = Output("Total", "The number of rows, int32.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ExpectAligned(label, indices);
    ctx.ExpectShape(indices, DataType::kInt64, {kUnknown, kUnknown});
    ctx.ExpectShape(label, DataType::kInt64, {ctx.DimsOf(indices)[0], 1});
    ctx.SetShape(accuracy, DataType::kFloat32, {1});
    ctx.SetShape(correct, DataType::kInt32, {1});
    ctx.SetShape(total, DataType::kInt32, {1});
  }

  template <class T>
  void Compute(Context& ctx) const {
    const int64_t rows = ctx.DimsOf(indices)[0];
    const int64_t k = ctx.DimsOf(indices)[1];
    const T* guesses = ctx.Read<T>(indices);
    const T* truth = ctx.Read<T>(label);
    float* share = ctx.Write<float>(accuracy);
    int32_t* right_rows = ctx.Write<int32_t>(correct);
    int32_t* all_rows = ctx.Write<int32_t>(total);
    ForEachRow(
        ctx.device(), 1, rows * k, LODFLOW_LAMBDA(int64_t, Team team) {
          int32_t right = 0;
          for (int64_t row = team.lane; row < rows; row += Team::kSize) {
            bool found = false;
            for (int64_t j = 0; j < k; ++j) found |= guesses[row * k + j] == truth[row];
            right += found ? 1 : 0;
          }
          right = team.Sum(right);
          if (team.lane != 0) return;
          if (share != nullptr)
            *share = rows > 0 ? static_cast<float>(right) / static_cast<float>(rows) : 0;
          if (right_rows != nullptr) *right_rows = right;
          if (all_rows != nullptr) *all_rows = static_cast<int32_t>(rows);
        });
  }
};

LODFLOW_OPERATOR(accuracy, Accuracy, NoGradient,
                 "The share of rows whose label is among the guesses.");
LODFLOW_KERNELS(accuracy, Accuracy, int64_t);

}  // namespace
}  // namespace lodflow
