#include "operators/low_precision/half_stack.h"

#include <cstring>

#include "operators/low_precision/half_operator.h"

namespace lodflow {
namespace {

struct Stack : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Batches with the same sequences, and then any position biases.", kList);
  InputSlot parameters = Input("Parameters", "Those of the steps, in order.", kList | kOptional);
  OutputSlot out = Output("Out", "float32, with the LoD of the batches.");
  HalfStack stack = {RequiredAttr<DataType>("dtype", "That of the 16-bit values."),
                     StepsOf(RequiredAttr<std::vector<int64_t>>("steps", "HalfSteps, as words.")),
                     RequiredAttr<std::vector<int64_t>>("row_bytes", "Those of each slot.")};

  static std::vector<HalfStep> StepsOf(const std::vector<int64_t>& words) {
    std::vector<HalfStep> steps(words.size() / HalfStepWords().size());
    if (!steps.empty())
      std::memcpy(static_cast<void*>(steps.data()), words.data(), words.size() * sizeof(int64_t));
    return steps;
  }

  void InferShape(Context& ctx) const override {
    const int64_t rows = ctx.DimsOf(x[0])[0];
    for (int k = 0; k < x.size && stack.row_bytes[k] > 0; ++k) {
      const DataType type = ctx.TypeOf(x[k]);
      ctx.ExpectShape(x[k], type, {rows, stack.row_bytes[k] / SizeOf(type)});
      ctx.ExpectAligned(x[k], x[0]);
    }
    ctx.SetShape(out, DataType::kFloat32, {rows, stack.row_bytes.back() / 4});
    ctx.ShareLoD(x[0], out);
  }

  void Launch(Context& ctx, cuda::KernelChain& chain) const {
    stack.Run(chain, ctx.LoDOf(x[0]), ctx.MultiInput<Tensor>(x), ctx.MultiInput<Tensor>(parameters),
              ctx.WriteBytes(out));
  }
};
LODFLOW_HALF_OPERATOR(half_stack, Stack, NotDifferentiable, "A chain of 16-bit operators.");

}  // namespace
}  // namespace lodflow
