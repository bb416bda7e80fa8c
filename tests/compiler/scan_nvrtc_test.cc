// The kernels of parallel scans compile, which needs no GPU.
#include "compiler/loops/loops.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "operators/scan/linear_scan.h"
#include "platform/codegen/cuda/runtime_kernels.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

scan::LinearScan ScanOf(const std::string& step) {
  const Batch feeds = {{"x", Noise({3, 64}, 1, {{0, 3}})}, {"h0", Noise({1, 64}, 2)}};
  ProgramDesc program = Script(Rnn("z = sigmoid(xt);" + step + "; out = assign(next)"), feeds);
  Verify(program);
  MakeNamesUnique(program);
  CompileLoops(program, {"y"}, {"x", "h0"});
  const auto op = std::ranges::find(program.blocks[0].ops, "@linear_scan", &OpDesc::type);
  return scan::DecodeScan(op->FindAttr("code")->integers);
}

TEST(ScanKernels, CompileWithAndWithoutCompensation) {
  const std::pair<const char*, size_t> steps[] = {
      {"kept = elementwise_mul(h, z); next = sum([kept xt])", 1},
      {"d = elementwise_sub(xt, h); e = elementwise_mul(d, z); next = sum([h e])", 2}};
  for (const auto& [step, entries] : steps) {
    const scan::LinearScan scan = ScanOf(step);
    EXPECT_EQ(scan.forward.entries.size(), entries);
    EXPECT_EQ(scan.backward.entries.size(), entries);
#ifdef LODFLOW_HAS_NVRTC
    for (const bool backward : {false, true}) {
      EXPECT_THAT(CompileKernel({scan::SourceOf(scan, backward, kFloat32)}, 90),
                  testing::HasSubstr("ScanKernel"));
    }
#endif
  }
}

}  // namespace
}  // namespace lodflow::test
