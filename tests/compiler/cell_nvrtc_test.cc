// The kernels of generated cells compile, which needs no GPU.
#include "api/dynamic_rnn.h"
#include "compiler/pipeline.h"
#include "framework/analysis/verify.h"
#include "operators/recurrent/engine/cell_source.h"
#include "operators/recurrent/engine/engine.h"
#include "operators/recurrent/engine/generated_cell.h"
#include "operators/recurrent/gru_cell.h"
#include "platform/codegen/cuda/runtime_kernels.h"
#include "tests/support/environment.h"

namespace lodflow::test {
namespace {

using recurrent::KernelPath;

// It has every kind of stage, and a GEMM of three column chunks.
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
  program = Compile(program, {.goal = {.fetches = {y[0]}}}).program;
  const auto cell = std::ranges::find(program.blocks[0].ops, "@cell", &OpDesc::type);
  return recurrent::DecodeCell(cell->FindAttr("code")->integers);
}

TEST(GeneratedCell, CompilesForEachPath) {
#ifdef LODFLOW_HAS_NVRTC
  const recurrent::GeneratedCell cell = NormalizedCell(300);
  const Precision single = Precision::Of(DataType::kFloat32);
  for (const auto* direction : {&cell.forward, &cell.backward}) {
    const auto sources = recurrent::SourcesOf(direction->code, cell.units, single, 90);
    const auto compiled = [&](KernelPath path, int cluster_limit = 0) {
      return CompileKernel({sources.at({path, single, cluster_limit})}, 90);
    };
    EXPECT_THAT(compiled(KernelPath::kStep), testing::HasSubstr("StepKernel"));
    EXPECT_THAT(compiled(KernelPath::kCluster, 12), testing::HasSubstr("ClusterKernel"));
    EXPECT_THAT(compiled(KernelPath::kGrid), testing::HasSubstr("GridKernel"));
  }
  const Precision wide = Precision::Of(DataType::kFloat64);
  const auto sources = recurrent::SourcesOf(cell.backward.code, cell.units, wide, 70);
  EXPECT_THAT(CompileKernel({sources.at({KernelPath::kStep, wide})}, 75),
              testing::HasSubstr("StepKernel"));
#else
  GTEST_SKIP() << "this build has no CUDA";
#endif
}

#ifdef LODFLOW_HAS_NVRTC
TEST(GeneratedCell, CompilesForTensorCores) {
  const recurrent::GeneratedCell cell = NormalizedCell(512);
  const auto source = [&](const recurrent::CellCode& code) {
    return recurrent::SourcesOf(code, cell.units, kTf32Precision, 80)
        .at({KernelPath::kGrid, kTf32Precision});
  };
  EXPECT_THAT(CompileKernel({source(cell.forward.code)}, 80), testing::HasSubstr("GridKernel"));
  // For a GPU that it does not know, NVRTC gives PTX, in which the instruction can be read.
  EXPECT_THAT(CompileKernel({source(cell.backward.code)}, 990),
              testing::HasSubstr(".f32.tf32.tf32.f32"));
}

TEST(GeneratedCell, CompilesFor16BitOperands) {
  const recurrent::GeneratedCell cell = NormalizedCell(256);
  recurrent::Specialization known = {.units = cell.units, .is_bound = true};
  for (int t = 0; t < recurrent::kMaxTensors; ++t) known.bindings.at(t) = {t, 0, cell.units, 0};
  const auto ptx = [&](const recurrent::CellCode& code, const recurrent::KernelKey& key) {
    return CompileKernel({recurrent::SourceOf(code, key, known)}, 990);
  };
  const Precision half = {.operand = OperandType::kFloat16};
  const Precision split = {.operand = OperandType::kBFloat16x3};
  EXPECT_THAT(ptx(cell.forward.code, {.path = KernelPath::kGrid, .precision = half}),
              testing::HasSubstr(".f32.f16.f16.f32"));
  EXPECT_THAT(ptx(cell.backward.code,
                  {.path = KernelPath::kMma, .precision = split, .block_units = 32, .tiles = 1}),
              testing::HasSubstr(".f32.bf16.bf16.f32"));
}

// The column kernel needs a GEMM in every stage, and a compiled loop begins with a stage that has
// none. So this prints a built-in cell, from the formulas that the CPU records of it.
TEST(GeneratedCell, CompilesForTheColumnKernel) {
  const recurrent::Compiled gru(recurrent::GruCell{{Activation::kSigmoid, Activation::kTanh}});
  const recurrent::Job job = gru.NewJob(DataType::kFloat32, {}, false);
  const Precision single = Precision::Of(job.type);
  const auto sources = recurrent::SourcesOf(*job.code, 512, single, 90);
  EXPECT_THAT(CompileKernel({sources.at({KernelPath::kColumn, single})}, 90),
              testing::HasSubstr("ColumnKernel"));
}
#endif

TEST(GeneratedCell, TakesOnlyTheKernelsThatSuitIt) {
  const auto paths = [](int64_t width, DataType type, int architecture) {
    const recurrent::GeneratedCell cell = NormalizedCell(width);
    std::vector<KernelPath> found;
    for (const auto& [key, text] :
         recurrent::SourcesOf(cell.forward.code, cell.units, Precision::Of(type), architecture)) {
      found.push_back(key.path);
    }
    return found;
  };
  using enum KernelPath;
  using testing::ElementsAre;
  EXPECT_THAT(paths(256, DataType::kFloat32, 90), ElementsAre(kStep, kCluster));
  EXPECT_THAT(paths(256, DataType::kFloat32, 80), ElementsAre(kStep, kGrid));
  EXPECT_THAT(paths(512, DataType::kFloat32, 90), ElementsAre(kStep, kGrid));
  EXPECT_THAT(paths(256, DataType::kFloat64, 90), ElementsAre(kStep));
}

}  // namespace
}  // namespace lodflow::test
