// The operators of a transformer whose activations are stored in 16 bits, on a GPU.
#include <cmath>
#include <cstring>

#include "operators/common/internal.h"
#include "operators/low_precision/half_kernels.h"
#include "operators/low_precision/half_stack.h"
#include "platform/cuda/half_gemm.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

const uint16_t* HalvesOf(Context& ctx, InputSlot slot) {
  return ctx.Has(slot) ? reinterpret_cast<const uint16_t*>(ctx.ReadBytes(slot)) : nullptr;
}

struct HalfFullyConnected : Operator {
  using Operator::Operator;
  InputSlot input = Input("Input", "16-bit rows, along the last axis.");
  InputSlot w = Input("W", "float32 weights of one shape, which count as side by side.", kList);
  InputSlot bias = Input("Bias", "Their biases.", kList | kOptional);
  OutputSlot out = Output("Out", "Input's leading axes and then all widths, with Input's LoD.");
  bool transposed = Attr("transposed", false, "Whether each of W is [width, columns].");
  bool widens = Attr("widens", false, "Whether Out is float32.");
  int activation = Choice("activation", {"", "relu", "gelu"}, "What is applied last.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({input}); }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(input);
    const int last = dims.rank() - 1;
    ctx.ExpectShape(w[0], DataType::kFloat32,
                    Dims{kUnknown, kUnknown}.With(transposed, dims[last]));
    ctx.SetShape(out, widens ? DataType::kFloat32 : ctx.TypeOf(input),
                 dims.With(last, w.size * ctx.DimsOf(w[0])[!transposed]));
    ctx.ShareLoD(input, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    if constexpr (kOnGpu) {
      const Dims& dims = ctx.DimsOf(input);
      const DataType result = widens ? DataType::kFloat32 : kTypeOf<T>;
      const auto join = [&](InputSlot slot, bool turn, DataType type) {
        return cuda::JoinWeights(ctx.device(), ctx.MultiInput<Tensor>(slot), turn, type);
      };
      const Buffer weights = join(w, transposed, kTypeOf<T>);
      const Buffer biases = bias.size > 0 ? join(bias, false, result) : Buffer();
      cuda::Multiply(ctx.device(),
                     {kTypeOf<T>, result, dims.Product(0, dims.rank() - 1),
                      w.size * ctx.DimsOf(w[0])[!transposed], dims[dims.rank() - 1],
                      ctx.ReadBytes(input), weights.data(), biases ? biases.data() : nullptr,
                      ctx.WriteBytes(out), static_cast<cuda::HalfGemm::Activation>(activation)});
    } else {
      Fail("it runs only on a GPU");
    }
  }
};
LODFLOW_INTERNAL_OPERATOR(half_fc, HalfFullyConnected, NotDifferentiable, "As fc.");
LODFLOW_INTERNAL_KERNELS(half_fc, HalfFullyConnected, float16, bfloat16);

struct HalfAttention : Operator {
  using Operator::Operator;
  InputSlot qkv = Input("QKV", "Q, K and V in 16 bits, or all three side by side in one.", kList);
  InputSlot bias = Input("PositionBias", "As that of sequence_attention.", kOptional);
  OutputSlot out = Output("Out", "In 16 bits.");
  int num_heads = RequiredAttr<int>("num_heads", "Each is 32 or 64 wide.");
  int window = Attr("window", 0, "As that of sequence_attention.");
  double scale = Attr("scale", 0.0, "As that of sequence_attention.");

  InputSlot Part(int k) const { return qkv[qkv.size == 1 ? 0 : k]; }
  int64_t Width(Context& ctx) const { return ctx.DimsOf(qkv[0])[1] / (qkv.size == 1 ? 3 : 1); }

  void InferShape(Context& ctx) const override {
    ExpectSameLengths(ctx, Part(2), Part(1));
    const int64_t queries = SequencesOf(ctx.LoDOf(Part(0))).count;
    const int64_t keys = SequencesOf(ctx.LoDOf(Part(1))).count;
    LODFLOW_CHECK(queries == keys, "the queries have {} sequences, but the keys have {}", queries,
                  keys);
    ctx.ShareShape(qkv[0], out, {ctx.DimsOf(qkv[0])[0], Width(ctx)});
  }

  template <class T>
  void Compute(Context& ctx) const {
    if constexpr (kOnGpu) {
      const int64_t width = Width(ctx), apart = qkv.size == 1 ? width : 0;
      const int head_width = static_cast<int>(width / num_heads);
      cuda::Attend(ctx.device(),
                   {kTypeOf<T>,
                    SequencesOn(ctx.device(), ctx.LoDOf(Part(0))),
                    SequencesOn(ctx.device(), ctx.LoDOf(Part(1))),
                    ctx.DimsOf(Part(0))[0],
                    HalvesOf(ctx, Part(0)),
                    HalvesOf(ctx, Part(1)) + apart,
                    HalvesOf(ctx, Part(2)) + 2 * apart,
                    ctx.DimsOf(Part(0))[1],
                    reinterpret_cast<uint16_t*>(ctx.WriteBytes(out)),
                    num_heads,
                    head_width,
                    static_cast<float>(scale != 0 ? scale : 1 / std::sqrt(head_width)),
                    window,
                    {ctx.ReadIfAny<float>(bias), ctx.Has(bias) ? ctx.DimsOf(bias)[1] / 2 : 0}});
    } else {
      Fail("it runs only on a GPU");
    }
  }
};
LODFLOW_INTERNAL_OPERATOR(half_attention, HalfAttention, NotDifferentiable,
                          "As sequence_attention, if that is not causal.");
LODFLOW_INTERNAL_KERNELS(half_attention, HalfAttention, float16, bfloat16);

struct ResidualNorm : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "float32 rows.");
  InputSlot branch = Input("Branch", "16-bit rows, to be added.", kOptional);
  InputSlot scale = Input("Scale", "A factor for each column.", kOptional);
  InputSlot bias = Input("Bias", "An offset for each column.", kOptional);
  OutputSlot sum = Output("Sum", "X + Branch.", kOptional);
  OutputSlot y = Output("Y", "Its layer norm.", kOptional);
  OutputSlot half_y = Output("HalfY", "The same in 16 bits.", kOptional);
  double epsilon = RequiredAttr<double>("epsilon", "ε.");
  DataType type = RequiredAttr<DataType>("dtype", "That of Branch and HalfY.");

  void InferShape(Context& ctx) const override {
    if (ctx.Has(branch)) {
      ctx.ExpectShape(branch, type, ctx.DimsOf(x));
      ctx.ExpectAligned(branch, x);
    }
    ctx.ShareShape(x, sum);
    ctx.ShareShape(x, y);
    ctx.SetShape(half_y, type, ctx.DimsOf(x));
    ctx.ShareLoD(x, half_y);
  }

  template <class T>
  void Compute(Context& ctx) const {
    if constexpr (kOnGpu) {
      const Dims& dims = ctx.DimsOf(x);
      cuda::Normalize(
          ctx.device(),
          {type, dims.Product(0, dims.rank() - 1), static_cast<int>(dims[dims.rank() - 1]),
           ctx.Read<T>(x), HalvesOf(ctx, branch), ctx.ReadIfAny<T>(scale), ctx.ReadIfAny<T>(bias),
           static_cast<T>(epsilon), ctx.Write<T>(sum), ctx.Write<T>(y),
           reinterpret_cast<uint16_t*>(ctx.WriteBytes(half_y))});
    } else {
      Fail("it runs only on a GPU");
    }
  }
};
LODFLOW_INTERNAL_OPERATOR(residual_norm, ResidualNorm, NotDifferentiable,
                          "A residual connection and a layer norm, in one pass.");
LODFLOW_INTERNAL_KERNELS(residual_norm, ResidualNorm, float);

struct Stack : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Sequences of float32 rows.");
  InputSlot parameters = Input("Parameters", "Those of the steps, in order.", kList | kOptional);
  OutputSlot out = Output("Out", "float32, with X's LoD.");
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
    ctx.ExpectShape(x, DataType::kFloat32, {kUnknown, stack.row_bytes.front() / 4});
    ctx.ShareShape(x, out, {ctx.DimsOf(x)[0], stack.row_bytes.back() / 4});
  }

  template <class T>
  void Compute(Context& ctx) const {
    if constexpr (kOnGpu) {
      stack.Run(ctx.device(), {ctx.LoDOf(x), ctx.Input<Tensor>(x)},
                ctx.MultiInput<Tensor>(parameters), ctx.WriteBytes(out));
    } else {
      Fail("it runs only on a GPU");
    }
  }
};
LODFLOW_INTERNAL_OPERATOR(half_stack, Stack, NotDifferentiable, "A chain of the three above.");
LODFLOW_INTERNAL_KERNELS(half_stack, Stack, float);

}  // namespace
}  // namespace lodflow
