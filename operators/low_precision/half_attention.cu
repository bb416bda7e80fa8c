#include "operators/low_precision/half_operator.h"

namespace lodflow {
namespace {

struct HalfAttentionBase : Operator {
  using Operator::Operator;
  InputSlot qkv = Input("QKV", "Q, K and V in 16 bits, or all three side by side in one.", kList);
  InputSlot bias = Input("PositionBias", "As that of sequence_attention.", kOptional);
  int num_heads = RequiredAttr<int>("num_heads", "Each is 32 or 64 wide.");
  int window = Attr("window", 0, "As that of sequence_attention.");
  double scale = RequiredAttr<double>("scale", "The factor of the scores.");
  DropoutAttributes dropout{*this};

  // Part 0 is Q, 1 is K and 2 is V.
  int IndexOf(int part) const { return qkv.size == 1 ? 0 : part; }
  int64_t ColumnOf(Context& ctx, int part) const { return qkv.size == 1 ? part * Width(ctx) : 0; }
  int64_t Width(Context& ctx) const { return ctx.DimsOf(qkv[0])[1] / (qkv.size == 1 ? 3 : 1); }

  cuda::HalfAttention With(Context& ctx, uint16_t* out, float* log_sums,
                           WeightDropout drawn) const {
    const auto part = [&](int k) { return ReadHalves(ctx, qkv[IndexOf(k)]) + ColumnOf(ctx, k); };
    return {ctx.TypeOf(qkv[0]),
            SequencesOn(ctx.device(), ctx.LoDOf(qkv[0])),
            SequencesOn(ctx.device(), ctx.LoDOf(qkv[IndexOf(1)])),
            ctx.DimsOf(qkv[0])[0],
            part(0),
            part(1),
            part(2),
            ctx.DimsOf(qkv[0])[1],
            out,
            num_heads,
            static_cast<int>(Width(ctx) / num_heads),
            static_cast<float>(scale),
            window,
            {ctx.ReadIfAny<float>(bias), ctx.Has(bias) ? ctx.DimsOf(bias)[1] / 2 : 0},
            log_sums,
            drawn};
  }
};

struct HalfAttention : HalfAttentionBase {
  using HalfAttentionBase::HalfAttentionBase;
  OutputSlot out = Output("Out", "In 16 bits.");
  OutputSlot log_sums = Output("LogSumExp", "[T, heads], for the gradient.", kOptional);
  OutputSlot seed = Output("Seed", "That of dropout, for the gradient.", kOptional);

  bool IsRandom() const override { return dropout.drops(); }

  void InferShape(Context& ctx) const override {
    ExpectSameLengths(ctx, qkv[IndexOf(2)], qkv[IndexOf(1)]);
    const int64_t queries = SequencesOf(ctx.LoDOf(qkv[0])).count;
    const int64_t keys = SequencesOf(ctx.LoDOf(qkv[IndexOf(1)])).count;
    LODFLOW_CHECK(queries == keys, "the queries have {} sequences, but the keys have {}", queries,
                  keys);
    const int64_t rows = ctx.DimsOf(qkv[0])[0];
    ctx.ShareShape(qkv[0], out, {rows, Width(ctx)});
    ctx.SetShape(log_sums, DataType::kFloat32, {rows, num_heads});
    dropout.InferSeed(ctx, seed);
  }

  void Launch(Context& ctx, cuda::KernelChain& chain) const {
    cuda::Apply(chain, With(ctx, WriteHalves(ctx, out), ctx.Write<float>(log_sums),
                            dropout.Draw(ctx, seed)));
  }
};

struct HalfAttentionGrad : HalfAttentionBase {
  using HalfAttentionBase::HalfAttentionBase;
  InputSlot out = Input("Out", "The forward result.");
  InputSlot log_sums = Input("LogSumExp", "From the forward operator.");
  InputSlot seed = dropout.SeedInput(*this);
  InputSlot dout = Input("Out@GRAD", "The gradient of Out.");
  OutputSlot dqkv = Output("QKV@GRAD", "The gradients of QKV.", kList | kOptional);
  OutputSlot dbias = Output("PositionBias@GRAD", "The gradient of PositionBias.", kOptional);

  void InferShape(Context& ctx) const override {
    ctx.ShareShapes(qkv, dqkv);
    if (ctx.Has(bias)) ctx.ShareShape(bias, dbias);
  }

  void Launch(Context& ctx, cuda::KernelChain& chain) const {
    uint16_t* gradients[3] = {};
    for (int k = 0; k < qkv.size; ++k) {
      gradients[k] = ctx.Wants(dqkv[k]) ? WriteHalves(ctx, dqkv[k])
                                        : ctx.Scratch<uint16_t>(ctx.DimsOf(qkv[k]).Product());
    }
    const auto part = [&](int k) { return gradients[IndexOf(k)] + ColumnOf(ctx, k); };
    cuda::Differentiate(
        chain,
        With(ctx, const_cast<uint16_t*>(ReadHalves(ctx, out)),
             const_cast<float*>(ctx.Read<float>(log_sums)), dropout.Drawn(ctx, seed)),
        {ctx.DimsOf(qkv[IndexOf(1)])[0], ReadHalves(ctx, dout), part(0), part(1), part(2),
         ctx.Write<float>(dbias)});
  }
};

LODFLOW_HALF_DIFFERENTIABLE(half_attention, HalfAttention, HalfAttentionGrad,
                            "As sequence_attention, if that is not causal.");

struct HalfRotation : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Q, K and V side by side, in 16 bits.");
  InputSlot cos = Input("Cos", "As that of rotary_embedding. It gets no gradient.");
  InputSlot sin = Input("Sin", "Likewise.");
  OutputSlot out = Output("Out", "X with Q and K rotated.");
  bool inverse = Attr("inverse", false, "Whether to turn the other way.");

  void InferShape(Context& ctx) const override {
    for (const InputSlot angles : {cos, sin}) {
      ctx.ExpectShape(angles, DataType::kFloat32, {ctx.DimsOf(x)[0], ctx.DimsOf(cos)[1]});
      ctx.ExpectAligned(angles, x);
    }
    ctx.ShareShape(x, out);
  }

  void Launch(Context& ctx, cuda::KernelChain& chain) const {
    const Dims& dims = ctx.DimsOf(x);
    cuda::Apply(chain, cuda::Rotation{ctx.TypeOf(x), dims[0], static_cast<int>(dims[1]),
                                      static_cast<int>(ctx.DimsOf(cos)[1]), ctx.ReadBytes(x),
                                      ctx.Read<float>(cos), ctx.Read<float>(sin),
                                      ctx.WriteBytes(out), inverse});
  }
};

void HalfRotationGradient(GradientMaker& g) {
  g.Add({g.type(),
         {{"X", g.OutputGradient("Out")}, {"Cos", g.Input("Cos")}, {"Sin", g.Input("Sin")}},
         {{"Out", g.InputGradient("X")}},
         {{"inverse", true}}});
}

LODFLOW_HALF_OPERATOR(half_rotation, HalfRotation, HalfRotationGradient, "As rotary_embedding.");

}  // namespace
}  // namespace lodflow
