// Which operators a GPU would run at a lower precision. test_transformers.py runs them.
#include "compiler/pipeline.h"
#include "framework/runtime/plan.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Not;

constexpr std::string_view kBert = R"(
    n = layer_norm(x); q = mul(n, wq); k = mul(n, wk); v = mul(n, wv)
    a = sequence_attention(q, k, v, bias, num_heads=2); o = mul(a, wq)
    d = dropout(o, dropout_implementation=upscale_in_train, is_test=TEST)
    s = elementwise_add(n, d); m = layer_norm(s); u = mul(m, wk); h = gelu(u); b = mul(h, wv)
    t = elementwise_add(m, b); y = layer_norm(t); loss = mean(y))";

constexpr std::string_view kModernBert = R"(
    p = sequence_positions(x); r = cast(p, out_dtype=REAL); angles = expand(r, expand_times=[1 16])
    c = cos(angles); s = sin(angles)
    n = layer_norm(x); qkv = mul(n, w3); [q k v] = split(qkv, axis=1, num=3)
    rq = rotary_embedding(q, c, s); rk = rotary_embedding(k, c, s)
    a = sequence_attention(rq, rk, v, num_heads=2, window=5); o = mul(a, wq)
    t = elementwise_add(x, o); m = layer_norm(t); u = mul(m, w2); [e f] = split(u, axis=1, num=2)
    g = gelu(e); h = elementwise_mul(g, f); b = mul(h, wv)
    z = elementwise_add(t, b); y = layer_norm(z); loss = mean(y))";

ProgramDesc Compiled(std::string_view block, DataType type, const Goal& goal) {
  Batch declared = {{"wq", Noise({64, 64}, 1)},  {"wk", Noise({64, 64}, 1)},
                    {"wv", Noise({64, 64}, 1)},  {"w2", Noise({64, 128}, 1)},
                    {"w3", Noise({64, 192}, 1)}, {"bias", Noise({2, 5}, 1)},
                    {"wg", Noise({64, 192}, 1)}};
  std::string script(block);
  if (const size_t mode = script.find("TEST"); mode != std::string::npos)
    script.replace(mode, 4, goal.loss.empty() ? "true" : "false");
  for (const auto& [name, value] : declared) script += "; param " + name;
  declared["x"] = Noise({3, 64}, 1, LoD::FromLengths({{3}}));
  return Compile(Script(script, WithReal(kFloat32, declared), kFloat32),
                 {.goal = goal, .feeds = {{"x", 1}}, .narrow_type = type})
      .program;
}

Names InternalTypes(const ProgramDesc& program) {
  Names types;
  for (const OpDesc& op : program.blocks[0].ops) {
    if (op.type.starts_with("@half") || op.type.starts_with("@residual")) types.push_back(op.type);
  }
  return types;
}

Names AllTypes(const ProgramDesc& program) {
  Names types;
  for (const OpDesc& op : program.blocks[0].ops) types.push_back(op.type);
  return types;
}

const Goal kTraining = {.fetches = {"loss"}, .loss = "loss", .optimizer = Optimizer()};

TEST(MixedPrecision, MakesOneGraphOfABlock) {
  for (const std::string_view block : {kBert, kModernBert}) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16}) {
      const ProgramDesc program = Compiled(block, type, {.fetches = {"y"}});
      EXPECT_THAT(InternalTypes(program), ElementsAre("@half_stack"));
      for (const char* wide : {"mul", "split", "sequence_attention", "layer_norm", "gelu"})
        EXPECT_THAT(AllTypes(program), Not(Contains(wide)));
    }
  }
}

TEST(MixedPrecision, TrainsABlockInBFloat16) {
  const ProgramDesc bert = Compiled(kBert, DataType::kBFloat16, kTraining);
  EXPECT_THAT(
      InternalTypes(bert),
      ElementsAre("@residual_norm", "@half_fc", "@half_attention", "@half_fc", "@residual_norm",
                  "@half_fc", "@half_fc", "@residual_norm", "@residual_norm_grad", "@half_fc_grad",
                  "@half_fc_grad", "@residual_norm_grad", "@half_fc_grad", "@half_attention_grad",
                  "@half_fc_grad"));
  const ProgramDesc modern = Compiled(kModernBert, DataType::kBFloat16, kTraining);
  EXPECT_THAT(InternalTypes(modern), Contains("@half_rotation").Times(2));
  EXPECT_THAT(InternalTypes(modern), Contains("@half_gate_grad"));
  for (const ProgramDesc* program : {&bert, &modern}) {
    for (const char* wide : {"mul", "dropout", "cast_grad", "layer_norm"})
      EXPECT_THAT(AllTypes(*program), Not(Contains(wide)));
    EXPECT_NO_THROW(MakePlan(*program, {{"x"}, {"loss"}}));
  }
}

TEST(MixedPrecision, KeepsGradientsOutOfFloat16) {
  EXPECT_THAT(InternalTypes(Compiled(kBert, DataType::kFloat16, kTraining)), ElementsAre());
}

TEST(MixedPrecision, SavesAnInputThatOnlyDenseLayersNeed) {
  const auto types_after = [](std::string_view activation) {
    const std::string script = Format(
        "h = {}(x); a = mul(h, wq); b = mul(h, wk); y = sum([a b]); loss = mean(y)", activation);
    return AllTypes(Compiled(script, DataType::kFloat16,
                             {.fetches = {"x@GRAD", "wq@GRAD", "wk@GRAD"}, .loss = "loss"}));
  };
  EXPECT_THAT(types_after("gelu"), Contains("@save_operand").Times(1));
  EXPECT_THAT(types_after("gelu"), Not(Contains(testing::StartsWith("mul_grad"))));
  EXPECT_THAT(types_after("tanh"), Not(Contains("@save_operand")));
}

TEST(MixedPrecision, LeavesGatesThatAreSeenInFloat32) {
  const auto is_private = [](const Names& fetches) {
    const ProgramDesc program =
        Compiled("p = mul(x, wg); [y] [gates] = gru(p, Weight=w3); loss = mean(y)",
                 DataType::kFloat16, {.fetches = fetches, .loss = "loss"});
    return std::ranges::find(program.blocks[0].ops, "gru", &OpDesc::type)
               ->FindAttr("private_gates") != nullptr;
  };
  EXPECT_TRUE(is_private({"w3@GRAD"}));
  EXPECT_FALSE(is_private({"w3@GRAD", "gates"}));
}

}  // namespace
}  // namespace lodflow::test
