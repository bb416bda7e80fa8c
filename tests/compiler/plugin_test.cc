// What the passes do with the operators of tests/support/namesake_plugin.cu. A plug-in cannot be
// unloaded, so each test runs in a process of its own.
#include "compiler/distributed/data_parallel.h"
#include "compiler/fluid/canonicalize.h"
#include "framework/analysis/verify.h"
#include "framework/registry.h"
#include "tests/support/gradients.h"
#include "tests/support/launcher.h"
#include "tests/support/plain_path.h"
#include "tests/support/process.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using Way = LoopReport::Path;

void LoadTestPlugin() { LoadPlugin(BuildFolder() / "lib/libnamesake_plugin.so"); }

bool InProcessWithPlugin() {
  if (!InProcessWith({{"LODFLOW_TEST_PLUGIN", "1"}})) return false;
  LoadTestPlugin();
  return true;
}

Batch Inputs() { return {{"x", Noise({7, 3}, 0, {{0, 2, 2, 6, 7}})}, {"h0", Noise({4, 3}, 1)}}; }

Batch Weights() {
  return {{"w", Noise({3, 3}, 2)}, {"u", Noise({3, 9}, 3)}, {"v", Noise({3, 9}, 4)}};
}

Batch Feeds() {
  Batch feeds = Inputs();
  feeds.merge(Weights());
  return feeds;
}

std::string Loop(const std::string& step) {
  return "param w; param u; param v" + Rnn(step + "; out = exp(next)") + "loss = mean(y)";
}

// An Elman step over the mirrored input.
std::string MirrorLoop(std::string_view attributes = "") {
  return Loop(Format("e = mirror(xt {}); r = mul(h, w); a = elementwise_add(e, r); next = tanh(a)",
                     attributes));
}

ProgramDesc Canonical(const std::string& script) {
  ProgramDesc program = Script(script, Feeds());
  Verify(program);
  return Canonicalize(program, OwnBackward::kRemove);
}

LoopReport ReportOn(const std::string& script) {
  ProgramDesc program = Canonical(script);
  return CompileLoops(program, {"loss"}, {"x", "h0"}).at(0);
}

// Backward emits built-in operators on the plain path too, so that cannot be the reference.
void ExpectRightGradients(const std::string& script) {
  const ProgramDesc program = Script(script, Feeds());
  const Batch expected = FiniteDifferences(program, Feeds(), "loss", NamesOf(Feeds()));
  for (const bool optimize : {false, true}) {
    const Model model(program, {.optimize = optimize});
    // A compiled loop that fails would run on the plain path, with a warning.
    testing::internal::CaptureStderr();
    const Batch actual = model.Differentiate("loss", NamesOf(expected))(Feeds());
    EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
    for (const auto& [name, gradient] : expected) EXPECT_TENSOR(actual.at(name), gradient) << name;
  }
}

TEST(APluginOperator, ThatIsRowWiseIsHoistedOutOfALoop) {
  if (!InProcessWithPlugin()) return;
  const LoopReport report = ReportOn(MirrorLoop());
  EXPECT_EQ(report.path, Way::kCell) << report.obstacle;
  EXPECT_EQ(report.moved_before, 1);
  ExpectRightGradients(MirrorLoop());

  for (const char* attributes : {"row_wise=false", "effects=true"}) {
    const LoopReport kept = ReportOn(MirrorLoop(attributes));
    EXPECT_EQ(kept.path, Way::kStepByStep) << attributes;
    EXPECT_EQ(kept.moved_before, 0) << attributes;
    ExpectRightGradients(MirrorLoop(attributes));
  }
}

TEST(APluginOperator, IsDecomposedOnlyIfThatCanBeRight) {
  if (!InProcessWithPlugin()) return;
  const auto loop = [](std::string_view call) {
    return Loop(Format("r = {}; a = elementwise_add(xt, r); next = tanh(a)", call));
  };
  EXPECT_EQ(ReportOn(loop("twice(h)")).path, Way::kCell);
  EXPECT_EQ(ReportOn(loop("twice_as_constant(h)")).path, Way::kStepByStep);
  ExpectMentions(ReportOn(loop("twice(h, slip=1)")).obstacle, {"contains itself"});
  ExpectMentions(ReportOn(loop("twice(h, slip=2)")).obstacle, {"unknown attribute 'scael'"});
  ExpectMentions(ReportOn(loop("twice(h, slip=3)")).obstacle, {"makes 'r", "[-1, 1]", "[-1, 3]"});
  for (int slip = 0; slip < 4; ++slip)
    ExpectRightGradients(loop(Format("twice(h, slip={})", slip)));
}

TEST(APluginOperator, ThatIsRowWiseKeepsItsShard) {
  if (!InProcessWithPlugin()) return;
  const auto shards = [](const std::string& script) {
    ProgramDesc program = Canonical(script);
    return ShardForward(program, {"h0", "x"}, "loss", {"loss", "y"}, 2).shards;
  };
  EXPECT_EQ(shards("y = mirror(x); loss = mean(y)"), NameSet{"y"});
  EXPECT_EQ(shards("y = mirror(x, row_wise=false); loss = mean(y)"), NameSet{});
  EXPECT_EQ(shards(MirrorLoop()), NameSet{"y"});
  EXPECT_ERROR(shards(MirrorLoop("row_wise=false")), "(mirror)", "which sequences a rank has");
}

TEST(Ranks, TrainWithAPluginsOperators) {
  SKIP_WITHOUT_MPI();
  if (!OnRanks({2})) return;
  LoadTestPlugin();
  const auto trained = [](bool distributed) {
    Model model(Script(MirrorLoop(), Feeds()), {.distributed = distributed});
    model.SetParameters(Weights());
    Batch results = model.Minimize("loss", {"sgd", 0.5, 0.01}, {"loss", "y"})(Inputs());
    results["w"] = model.Parameter("w");
    return results;
  };
  const Batch together = trained(true);
  for (const auto& [name, alone] : trained(false)) EXPECT_TENSOR(together.at(name), alone) << name;
  EXPECT_NE(Difference(together.at("w"), Weights().at("w")), "");
}

TEST(ANamesake, IsNotWhatAPassEmits) {
  if (!InProcessWithPlugin()) return;
  for (const char* step :
       {"p = mul(xt, v); next = gru_unit(p, h, u)",
        "p = matmul(h, w, transpose_Y=true); a = elementwise_add(p, xt); next = layer_norm(a)",
        // The pieces of this cell have two widths, so some are padded.
        "p = mul(h, u); q = softmax(p); r = matmul(q, v, transpose_Y=true);"
        "next = elementwise_add(r, xt)"}) {
    SCOPED_TRACE(step);
    const LoopReport report = ReportOn(Loop(step));
    EXPECT_EQ(report.path, Way::kCell) << report.obstacle;
    ExpectRightGradients(Loop(step));
  }
}

TEST(ANamesake, IsNotWhatAPassMatches) {
  if (!InProcessWithPlugin()) return;
  ExpectRightGradients(
      Loop("a = dropout(h); b = assign(xt); c = elementwise_add(a, b); next = tanh(c)"));
  const Model model(Script(Loop("a = dropout(h); next = assign(a)"), Feeds()));
  const Model plain(
      Script(Loop("a = elementwise_add(h, h); next = elementwise_add(a, a)"), Feeds()));
  EXPECT_TENSOR(model.Run({"y"})(Feeds())["y"], plain.Run({"y"})(Feeds())["y"]);
}

TEST(ANamesake, KeepsItsNameInMessages) {
  if (!InProcessWithPlugin()) return;
  const Batch integers = {{"x", Dense("[[1]]", kInt64)}};
  EXPECT_ERROR(Model(Script("y = clip(x)", integers)).Run({"y"})(integers), "operator 0 (clip)");
}

}  // namespace
}  // namespace lodflow::test
