#include "operators/low_precision/half_operator.h"
#include "platform/grouped_launch.h"

namespace lodflow {
namespace {

struct HalfDenseBase : Operator {
  using Activation = cuda::HalfGemm::Activation;

  using Operator::Operator;
  InputSlot input = Input("Input", "16-bit rows, along the last axis.");
  InputSlot w = Input("W", "float32 weights of one shape, which count as side by side.", kList);
  InputSlot bias = Input("Bias", "Their biases.", kList | kOptional);
  bool transposed = Attr("transposed", false, "Whether each of W is [width, columns].");
  Activation activation =
      static_cast<Activation>(Choice("activation", {"", "relu", "gelu"}, "What is applied last."));

  int64_t Width(Context& ctx) const { return w.size * ctx.DimsOf(w[0])[!transposed]; }
};

struct HalfDense : HalfDenseBase {
  using HalfDenseBase::HalfDenseBase;
  OutputSlot out = Output("Out", "Input's leading axes and then all widths, with Input's LoD.");
  OutputSlot rounded = Output("Rounded", "All of W in 16 bits, for the gradient.", kOptional);
  OutputSlot sums = Output("Sums", "What GELU is applied to, for the gradient.", kOptional);
  bool widens =
      Attr("widens", false, "Whether Out is float32. With a gradient, it is not activated.");

  Independence Independent(Context& /*ctx*/) const override { return RowWise({input}); }

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(input);
    const DataType type = ctx.TypeOf(input);
    ctx.ExpectShape(w[0], DataType::kFloat32,
                    Dims{kUnknown, kUnknown}.With(transposed, dims.back()));
    const Dims result = dims.With(dims.rank() - 1, Width(ctx));
    ctx.SetShape(out, widens ? DataType::kFloat32 : type, result);
    ctx.ShareLoD(input, out);
    ctx.SetShape(rounded, type, {dims.back(), Width(ctx)});
    ctx.SetShape(sums, type, result);
  }

  void Launch(Context& ctx, cuda::KernelChain& /*chain*/) const {
    DeviceContext& device = ctx.device();
    const Dims& dims = ctx.DimsOf(input);
    const DataType type = ctx.TypeOf(input), result = widens ? DataType::kFloat32 : type;
    const auto matrices = ctx.MultiInput<Tensor>(w), vectors = ctx.MultiInput<Tensor>(bias);
    const cuda::JoinedWeights weights = {matrices, transposed, type},
                              biases = {vectors, false, result};
    Buffer kept[2];
    std::byte *b = ctx.WriteBytes(rounded), *offsets = nullptr;
    if (b != nullptr) {  // They are being trained, and not worth keeping.
      if (bias.size > 0) offsets = ctx.Scratch<std::byte>(Width(ctx) * SizeOf(result));
      GroupedLaunch(device, [&] {
        weights.WriteTo(device, b);
        biases.WriteTo(device, offsets);
      });
    } else {
      b = (kept[0] = weights.Kept(device)).data();
      if (bias.size > 0) offsets = (kept[1] = biases.Kept(device)).data();
    }
    cuda::Multiply(device,
                   {type, result, RowsOf(dims), Width(ctx), dims.back(), ctx.ReadBytes(input), b,
                    offsets, ctx.WriteBytes(out), activation, ctx.WriteBytes(sums)});
  }
};

struct HalfDenseGrad : HalfDenseBase {
  using HalfDenseBase::HalfDenseBase;
  InputSlot rounded = Input("Rounded", "From the forward operator.");
  InputSlot activated = Input("Activated", "Its Sums for GELU, and its Out for ReLU.", kOptional);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dinput = Output("Input@GRAD", "In 16 bits.", kOptional);
  OutputSlot dw = Output("W@GRAD", "In float32.", kList | kOptional);
  OutputSlot dbias = Output("Bias@GRAD", "In float32.", kList | kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ShareShape(input, dinput);
    ctx.ShareShapes(w, dw);
    ctx.ShareShapes(bias, dbias);
  }

  static float* WriteAll(Context& ctx, OutputSlot list, int64_t size) {
    PooledVector<OutputSlot> slots;
    for (int k = 0; k < list.size; ++k) slots.push_back(list[k]);
    return WriteJoined(ctx, slots, size);
  }

  void Launch(Context& ctx, cuda::KernelChain& chain) const {
    const DataType type = ctx.TypeOf(input);
    const int64_t rows = RowsOf(ctx.DimsOf(input)), depth = ctx.DimsOf(input).back();
    const int64_t width = Width(ctx), each = width / w.size;
    uint16_t* changed = ctx.Has(activated) || ctx.TypeOf(dout) != type
                            ? ctx.Scratch<uint16_t>(rows * width)
                            : nullptr;
    if (float* bias_sums = WriteAll(ctx, dbias, each); bias_sums != nullptr || changed != nullptr) {
      cuda::Differentiate(chain, {rows, width, ctx.TypeOf(dout), ctx.ReadBytes(dout), activation,
                                  ReadHalves(ctx, activated), changed, bias_sums});
    }
    const uint16_t* dsums = changed != nullptr ? changed : ReadHalves(ctx, dout);
    if (ctx.Wants(dinput)) {
      cuda::HalfGemm gemm = {type,
                             type,
                             rows,
                             depth,
                             width,
                             dsums,
                             ctx.ReadBytes(rounded),
                             nullptr,
                             ctx.WriteBytes(dinput)};
      gemm.transpose_b = true;
      cuda::Multiply(ctx.device(), gemm);
    }

    float* matrices = WriteAll(ctx, dw, depth * each);
    if (matrices == nullptr) return;
    if (rows == 0) return ctx.device().Zero(matrices, depth * width * sizeof(float));
    cuda::HalfGemm gemm = {type,    DataType::kFloat32,   depth, each,
                           rows,    ctx.ReadBytes(input), dsums, nullptr,
                           matrices};
    gemm.transpose_a = true;
    gemm.b_pitch = width;
    gemm.batch = {w.size, 0, each};
    if (transposed) {
      std::swap(gemm.m, gemm.n);
      std::swap(gemm.a, gemm.b);
      std::swap(gemm.a_pitch, gemm.b_pitch);
      std::swap(gemm.batch.a, gemm.batch.b);
    }
    cuda::Multiply(ctx.device(), gemm);
  }
};

void HalfDenseGradient(GradientMaker& g) {
  OpDesc op = {"@half_fc_grad",
               {{"Rounded", g.Output("Rounded")}, {"Out@GRAD", g.OutputGradient("Out")}},
               {},
               g.attrs()};
  for (const std::string slot : {"Input", "W", "Bias"}) {
    op.SetInput(slot, g.Input(slot));
    op.SetOutput(GradientName(slot), g.InputGradient(slot));
  }
  const auto activation = op.FindAttr("activation")->As<std::string>();
  if (!activation.empty())
    op.SetInput("Activated", g.Output(activation == "gelu" ? "Sums" : "Out"));
  g.Add(std::move(op));
}

LODFLOW_HALF_OPERATOR(half_fc, HalfDense, HalfDenseGradient, "As fc.");
LODFLOW_HALF_OPERATOR(half_fc_grad, HalfDenseGrad, NotDifferentiable, "Its gradient.");

struct HalfGate : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "16-bit rows, each of which is a and then b.");
  OutputSlot out = Output("Out", "gelu(a) × b.");

  void InferShape(Context& ctx) const override {
    const Dims& dims = ctx.DimsOf(x);
    ctx.ShareShape(x, out, dims.With(dims.rank() - 1, dims.back() / 2));
  }

  void Launch(Context& ctx, cuda::KernelChain& chain) const {
    const Dims& dims = ctx.DimsOf(x);
    cuda::Apply(chain, cuda::Gate{ctx.TypeOf(x), RowsOf(dims), dims.back() / 2, ctx.ReadBytes(x),
                                  ctx.WriteBytes(out)});
  }
};

struct HalfGateGrad : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "The forward input.");
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dx = Output("X@GRAD", "The gradient of X.");

  void InferShape(Context& ctx) const override { ctx.ShareShape(x, dx); }

  void Launch(Context& ctx, cuda::KernelChain& chain) const {
    const Dims& dims = ctx.DimsOf(dout);
    cuda::Differentiate(chain,
                        {ctx.TypeOf(x), RowsOf(dims), dims.back(), ctx.ReadBytes(x),
                         const_cast<std::byte*>(ctx.ReadBytes(dout))},
                        ctx.WriteBytes(dx));
  }
};

LODFLOW_HALF_DIFFERENTIABLE(half_gate, HalfGate, HalfGateGrad, "The gated activation GEGLU.");

}  // namespace
}  // namespace lodflow
