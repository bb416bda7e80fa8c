#include "framework/analysis/use_def.h"

#include "framework/analysis/dead_code.h"
#include "framework/analysis/verify.h"
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using Keep = LiveOperators::Keep;
using Positions = std::vector<OpPosition>;

ProgramDesc Verified(const std::string& script) {
  ProgramDesc program = Script(script, {{"x", Noise({2, 3}, 0)}});
  Verify(program);
  return program;
}

const std::string kBranch = R"(
    y = exp(x)
    c = fill_constant(shape=[1], dtype=0)
    conditional_block(c, is_scalar_condition=true) {
      inner = elementwise_add(y, y)
      unused = sin(x)
      y = tanh(inner)
    }
    z = relu(y))";

TEST(UseDef, ListsWritersAndReadersOfAllBlocks) {
  ProgramDesc program = Verified(kBranch);
  MakeNamesUnique(program);
  const UseDef use_def(program);
  EXPECT_EQ(use_def.Writers("y"), (Positions{{0, 0}, {1, 2}}));
  EXPECT_EQ(use_def.Readers("y"), (Positions{{1, 0}, {1, 0}, {0, 3}}));
  EXPECT_EQ(use_def.Writers("x"), Positions());
  EXPECT_EQ(use_def.RunnerOf(1), (OpPosition{0, 2}));
  EXPECT_EQ(UseDef(program, 1).Writers("y"), (Positions{{1, 2}}));
}

TEST(UseDef, LetsAnOperatorStandForItsSubBlock) {
  ProgramDesc program = Verified(kBranch);
  MakeNamesUnique(program);
  const UseDef use_def(program);
  EXPECT_EQ(use_def.ReadersIn(0, "y"), (std::vector<size_t>{2, 3}));
  EXPECT_EQ(use_def.ReachingDefinition("y", {0, 0}), std::nullopt);
  EXPECT_EQ(use_def.ReachingDefinition("y", {0, 2}), 0);
  EXPECT_EQ(use_def.ReachingDefinition("y", {0, 3}), 2);
  EXPECT_EQ(use_def.ReachingDefinition("inner", {0, 4}), std::nullopt);
  EXPECT_TRUE(use_def.IsUnchanged("y", 0, 1, 2));
  EXPECT_FALSE(use_def.IsUnchanged("y", 0, 2, 3));
}

TEST(UseDef, TellsWhoseGradientsAreRead) {
  const ProgramDesc program = Verified("y = exp(x); g = sum([y@GRAD x])");
  const UseDef use_def(program);
  EXPECT_TRUE(use_def.IsGradientRead("y"));
  EXPECT_FALSE(use_def.IsGradientRead("x"));
  EXPECT_TRUE(LiveOperators(use_def, {"g"}).Contains({0, 0}));
}

TEST(UseDef, GivesOneAbstractValueForAllThatAVariableHolds) {
  const ProgramDesc program =
      Verified("y = exp(x); y = concat([y y], axis=1); z = exp(x); z = mean(z)");
  const UseDef use_def(program);
  EXPECT_EQ(use_def.ValueOf(0, "x").Get<Tensor>().dims(), (Dims{kUnknown, 3}));
  EXPECT_EQ(use_def.ValueOf(0, "y").Get<Tensor>().dims(), (Dims{kUnknown, kUnknown}));
  EXPECT_FALSE(use_def.IsMixed(0, "y"));
  EXPECT_TRUE(use_def.IsMixed(0, "z"));
}

TEST(UseDefCache, AnalysesAgainOnlyAfterAnEdit) {
  ProgramDesc program = Verified("y = concat([x x], axis=1)");
  UseDefCache cache;
  const auto width = [](const auto& use_def) {
    return use_def->ValueOf(0, "y").template Get<Tensor>().dims()[1];
  };
  const auto first = cache.For(program);
  EXPECT_EQ(cache.For(ProgramDesc(program)), first);

  program.blocks[0].ops[0].SetInput("X", {"x", "x", "x"});
  EXPECT_EQ(width(cache.For(program)), 9);
  program.blocks[0].ops[0].SetAttr("axis", 0);
  EXPECT_EQ(width(cache.For(program)), 3);
  program.blocks[0].FindVar("x")->dims[1] = 5;
  EXPECT_EQ(width(cache.For(program)), 5);
  EXPECT_EQ(width(first), 6);
}

std::string Swept(ProgramDesc program, const NameSet& roots, Keep keep) {
  const UseDef use_def(program);
  LiveOperators(use_def, roots, keep).Sweep(program);
  Names types;
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) { types.push_back(op.type); });
  return Join(types, " ");
}

TEST(LiveOperators, KeepsAnOverwrittenValueOnlyWithAllWriters) {
  const ProgramDesc program = Verified("y = exp(x); unused = sin(y); y = log(x); z = tanh(y)");
  EXPECT_EQ(Swept(program, {"z"}, Keep::kAllWriters), "exp log tanh");
  EXPECT_EQ(Swept(program, {"z"}, Keep::kReachingDefinitions), "log tanh");
  EXPECT_EQ(Swept(program, {"unused"}, Keep::kReachingDefinitions), "exp sin");
}

TEST(LiveOperators, LetsADefinitionReachPastAnUpdate) {
  const ProgramDesc program = Verified(R"(
      i = fill_constant(shape=[1], dtype=3); a = write_to_array(X=x, I=i)
      j = increment(i); a = write_to_array(X=x, I=j))");
  EXPECT_EQ(Swept(program, {"a"}, Keep::kReachingDefinitions),
            "fill_constant write_to_array increment write_to_array");
}

TEST(LiveOperators, LetsADefinitionReachPastABranch) {
  const ProgramDesc program = Verified(R"(
      y = exp(x); c = fill_constant(shape=[1], dtype=0)
      conditional_block(c, is_scalar_condition=true) {
        y = tanh(x)
      })");
  EXPECT_EQ(Swept(program, {"y"}, Keep::kReachingDefinitions),
            "exp fill_constant conditional_block tanh");
}

TEST(LiveOperators, SweepsInsideBlocksOnlyWithAllWriters) {
  ProgramDesc program = Verified(kBranch);
  MakeNamesUnique(program);
  EXPECT_EQ(Swept(program, {"z"}, Keep::kAllWriters),
            "exp fill_constant conditional_block elementwise_add tanh relu");
  EXPECT_THAT(Swept(program, {"z"}, Keep::kReachingDefinitions), testing::HasSubstr("sin"));
  EXPECT_EQ(Swept(program, {"c"}, Keep::kAllWriters), "fill_constant");

  const UseDef use_def(program);
  const LiveOperators live(use_def, {"y"});
  EXPECT_TRUE(live.Needs("inner"));
  EXPECT_FALSE(live.Needs("unused"));
}

}  // namespace
}  // namespace lodflow::test
