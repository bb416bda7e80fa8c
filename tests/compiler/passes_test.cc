// Which operators the passes leave. The operator table checks their results, by running every case
// with and without them.
#include "compiler/passes/fuse_epilogues.h"
#include "compiler/passes/pair_operators.h"
#include "compiler/passes/pruning.h"
#include "framework/analysis/verify.h"
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

template <class Pass>
std::string TypesAfter(const std::string& script, const Pass& pass) {
  ProgramDesc program = Script(script + "; param w; param b", {{"x", Seqs("[[[1, 2, 3]]]")},
                                                               {"w", Noise({3, 3}, 0)},
                                                               {"b", Noise({3}, 0)},
                                                               {"u", Dense("[[1, 2, 3]]")}});
  Verify(program);
  pass(program);
  Names types;
  for (const OpDesc& op : program.blocks[0].ops) types.push_back(op.type);
  return Join(types, " ");
}

TEST(PairOperators, JoinsOnlyIndependentOperatorsThatRun) {
  const auto paired = [](const std::string& script, const Names& fetches) {
    return TypesAfter(script, [&](ProgramDesc& program) { PairOperators(program, fetches); });
  };
  const std::string script = "p = gru(x, Weight=u); e = exp(p); v = relu(x); q = gru(v, Weight=u)";
  EXPECT_EQ(paired(script, {"e", "q"}), "relu gru_pair exp");
  EXPECT_EQ(paired(script, {"e"}), "gru exp relu gru");
  EXPECT_EQ(paired("p = gru(x, Weight=u); v = mul(p, u); q = gru(v, Weight=u)", {"q"}),
            "gru mul gru");
  EXPECT_EQ(paired("p = gru(x, Weight=u); x = exp(x); q = gru(x, Weight=u)", {"p", "q"}),
            "gru exp gru");
}

TEST(PairGemms, JoinsNeighboursWithOneInput) {
  const auto paired = [](const std::string& script, const Names& fetches = {"p", "q"}) {
    return TypesAfter(script, [&](ProgramDesc& program) { PairGemms(program, fetches); });
  };
  EXPECT_EQ(paired("p = mul(x, w); q = mul(x, w)"), "@mul_pair");
  EXPECT_EQ(paired("p = fc(x, w, b); q = fc(x, w)"), "@fc_pair");
  EXPECT_EQ(paired("p = mul(x, w); q = mul(x, w)", {"p"}), "mul mul");
  EXPECT_EQ(paired("p = mul(x, w); q = mul(u, w)"), "mul mul");
  EXPECT_EQ(paired("p = mul(w, w); q = mul(w, p)"), "mul mul");
}

TEST(EvalProgram, KeepsTheValueThatABranchMayLeave) {
  const std::string script = R"(
      y = exp(u); c = fill_constant(shape=[1], dtype=0)
      conditional_block(c, is_scalar_condition=true) {
        y = tanh(u)
      })";
  EXPECT_EQ(
      TypesAfter(script, [](ProgramDesc& program) { program = EvalProgram(program, {}, {"y"}); }),
      "exp fill_constant conditional_block");
}

TEST(EvalProgram, CutsAtAFeedThatTheProgramComputes) {
  const auto cut = [](const std::string& feed, const Names& fetches) {
    return TypesAfter(
        "e = exp(u); [p q] = split(e, sections=[1, 2], axis=1); y = tanh(p)",
        [&](ProgramDesc& program) { program = EvalProgram(program, {feed}, fetches); });
  };
  EXPECT_EQ(cut("e", {"y"}), "split tanh");
  EXPECT_EQ(cut("p", {"y"}), "tanh");
  EXPECT_ERROR(cut("p", {"y", "q"}), "cannot feed 'p'", "needed for another result");
}

TEST(FuseEpilogues, KeepsWhatIsReadElsewhere) {
  const auto fused = [](const std::string& script, const NameSet& kept = {}) {
    return TypesAfter(script, [&](ProgramDesc& program) { FuseEpilogues(program, kept); });
  };
  const std::string layer = "p = mul(x, w); q = elementwise_add(p, b); y = tanh(q)";
  EXPECT_EQ(fused(layer), "fc");
  EXPECT_EQ(fused(layer + "; z = relu(y)"), "fc relu");
  EXPECT_EQ(fused(layer, {"q"}), "fc tanh");
  EXPECT_EQ(fused(layer + "; z = exp(p)"), "mul elementwise_add tanh exp");
  EXPECT_EQ(fused(layer + "; stop p"), "mul elementwise_add tanh");
  EXPECT_EQ(fused("p = matmul_v2(x, w); q = elementwise_add(p, b)"), "fc");
  EXPECT_EQ(fused("p = matmul_v2(x, w, trans_y=true); q = elementwise_add(p, b)"),
            "matmul_v2 elementwise_add");
  EXPECT_EQ(fused("p = mul(x, w); q = elementwise_add(p, b, axis=0)"), "mul elementwise_add");
}

}  // namespace
}  // namespace lodflow::test
