// The table of passes: which of them run, and that each leaves a whole program.
#include "compiler/pipeline.h"

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/analysis/verify.h"
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using testing::ElementsAre;

ProgramDesc Tagger() {
  const Batch declared = {{"x", Noise({3, 4}, 1, LoD::FromLengths({{3}}))},
                          {"h0", Noise({1, 4}, 2)},
                          {"w", Noise({4, 4}, 3)},
                          {"b", Noise({4}, 4)}};
  ProgramDesc program = Script(
      "param w; param b\n" +
          Rnn("p = mul(h, w); s = sum([p xt]); next = tanh(s); out = assign(next)") +
          "\nq = mul(y, w); r = elementwise_add(q, b); e = exp(r); u = sqrt(e); loss = mean(u)",
      declared);
  Verify(program);
  return program;
}

// After each pass, every operator must fit its schema and its inputs, which must all be declared.
Names PassesFor(CompileRequest request) {
  request.feeds = {{"h0", 0}, {"x", 1}};
  Names passes;
  Compile(Tagger(), request, [&](std::string_view pass, const ProgramDesc& program) {
    passes.emplace_back(pass);
    EXPECT_EQ(ErrorOf([&] { ShapeInference(program).InferBlock(0); }), "(no error)") << pass;
    ForEachOp(program, 0, [&](int block, const OpDesc& op) {
      for (const std::string& name : op.Reads())
        EXPECT_NE(FindVar(program, block, name), nullptr) << pass << " leaves " << name;
    });
  });
  return passes;
}

const Goal kTraining = {.fetches = {"loss"}, .loss = "loss", .optimizer = Optimizer()};

TEST(Pipeline, ThePlainPathRunsOnlyWhatTheGoalNeeds) {
  EXPECT_THAT(PassesFor({.goal = {.fetches = {"y"}, .read_only = true}, .optimize = false}),
              ElementsAre("canonicalize"));
  EXPECT_THAT(
      PassesFor({.goal = kTraining, .optimize = false}),
      ElementsAre("canonicalize", "freeze-state", "backward", "optimizer", "check-updates"));
}

TEST(Pipeline, EachPassLeavesAWholeProgram) {
  for (const LoopForm loops : {LoopForm::kCompiled, LoopForm::kPlain}) {
    EXPECT_THAT(PassesFor({.goal = kTraining, .loops = loops, .ranks = 2}),
                testing::IsSupersetOf({"shard", "fuse-elementwise", "pair-gemms", "all-reduce"}));
    EXPECT_THAT(PassesFor({.goal = {.fetches = {"u"}, .pull_back_to = {"x", "w"}}, .loops = loops}),
                testing::IsSupersetOf({"split", "backward", "defer-weight-gradients"}));
  }
}

TEST(Pipeline, ReportsLoopsAndTheOptimizersState) {
  const CompiledProgram compiled = Compile(Tagger(), {kTraining, {{"h0", 0}, {"x", 1}}});
  ASSERT_EQ(compiled.loops.size(), 1);
  EXPECT_EQ(compiled.loops[0].path, LoopReport::Path::kCell) << compiled.loops[0].obstacle;
  EXPECT_EQ(compiled.optimizer_state.at("w@adam@Moment1").dims(), (Dims{4, 4}));
}

}  // namespace
}  // namespace lodflow::test
