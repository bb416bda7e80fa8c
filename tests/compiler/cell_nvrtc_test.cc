// The kernels of generated cells compile, which needs no GPU.
#include "api/dynamic_rnn.h"
#include "compiler/loops/loops.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "operators/recurrent/engine/generated_cell.h"
#include "platform/codegen/cuda/runtime_kernels.h"
#include "tests/support/environment.h"

namespace lodflow::test {
namespace {

// It has every kind of stage, and a product of three blocks.
recurrent::GeneratedCell NormalizedCell(int64_t width) {
  Builder b;
  const Var x = b.Input("x", {-1, 3 * width}, 1);
  const Var w = b.Input("w", {width, 3 * width});
  const Var gain = b.Input("gain", {3 * width});
  const Names y = DynamicRnn(b, {x}, [&](RnnStep& step) {
    const Var h = step.Memory({width}, 0.0);
    const Var sums = b.Op("sum", {{"X", Names{step.Input(0), b.Op("mul", {{"X", h}, {"Y", w}})}}});
    const Names parts = {b.Local("a"), b.Local("b"), b.Local("c")};
    b.Write("split", {{"X", b.Op("layer_norm", {{"X", sums}, {"Scale", gain}})}}, {{"Out", parts}},
            {{"num", 3}, {"axis", 1}});
    const Var next = b.Op(
        "sum", {{"X", Names{b.Op("tanh", {{"X", parts[0]}}), b.Op("sigmoid", {{"X", parts[1]}}),
                            b.Op("softmax", {{"X", parts[2]}})}}});
    step.Update(h, next);
    step.Output(next);
  });
  ProgramDesc program = b.program();
  Verify(program);
  MakeNamesUnique(program);
  CompileLoops(program, {y[0]});
  const auto cell = std::ranges::find(program.blocks[0].ops, "@cell", &OpDesc::type);
  return recurrent::DecodeCell(cell->FindAttr("code")->integers);
}

TEST(GeneratedCell, CompilesForEachPath) {
#ifdef LODFLOW_HAS_NVRTC
  const recurrent::GeneratedCell cell = NormalizedCell(300);
  for (const auto* direction : {&cell.forward, &cell.backward}) {
    const auto sources =
        recurrent::SourcesOf(direction->code, cell.units, DataType::kFloat32, 90, false);
    EXPECT_THAT(CompileKernel({sources.step}, 90), testing::HasSubstr("StepKernel"));
    EXPECT_THAT(CompileKernel({sources.cluster}, 90), testing::HasSubstr("ClusterKernel"));
    EXPECT_THAT(CompileKernel({sources.grid}, 90), testing::HasSubstr("GridKernel"));
  }
  const auto wide =
      recurrent::SourcesOf(cell.backward.code, cell.units, DataType::kFloat64, 70, false);
  EXPECT_THAT(CompileKernel({wide.step}, 75), testing::HasSubstr("StepKernel"));
#else
  GTEST_SKIP() << "this build has no CUDA";
#endif
}

TEST(GeneratedCell, TakesOnlyTheKernelsThatSuitIt) {
  const auto kernels = [](int64_t width, DataType type, int architecture) {
    const recurrent::GeneratedCell cell = NormalizedCell(width);
    const auto sources =
        recurrent::SourcesOf(cell.forward.code, cell.units, type, architecture, false);
    return Format("{}{}", sources.cluster.empty() ? "" : "cluster",
                  sources.grid.empty() ? "" : "grid");
  };
  EXPECT_EQ(kernels(256, DataType::kFloat32, 90), "cluster");
  EXPECT_EQ(kernels(256, DataType::kFloat32, 80), "grid");
  EXPECT_EQ(kernels(512, DataType::kFloat32, 90), "grid");
  EXPECT_EQ(kernels(256, DataType::kFloat64, 90), "");
}

}  // namespace
}  // namespace lodflow::test
