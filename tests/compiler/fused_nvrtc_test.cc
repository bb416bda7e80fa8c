#include "compiler/pipeline.h"
#include "framework/analysis/verify.h"
#include "operators/fusion/fusion.h"
#include "operators/fusion/generated_map.h"
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// The forward and the backward kernel of a group whose variables' names all start with `prefix`.
std::vector<KernelSource> Sources(const std::string& prefix, DataType type) {
  ProgramDesc program =
      Script("p = elementwise_add(x, b); q = gelu(p); y = elementwise_pow(q, x)", {});
  for (const char* name : {"x", "b"}) {
    program.blocks[0].AddVar({prefix + name, VarDesc::Kind::kTensor, type, {3}});
  }
  for (OpDesc& op : program.blocks[0].ops) {
    for (const std::string& name : op.Reads()) op.RenameInputs(name, prefix + name);
    op.RenameOutputs(op.Writes()[0], prefix + op.Writes()[0]);
    op.SetAttr("note", prefix);
  }
  Verify(program);
  program = Compile(program, {.goal = {.fetches = {prefix + "y"}}}).program;
  EXPECT_EQ(program.blocks[0].ops.size(), 1U);
  const Fusion fusion = Fusion::Decode(program.blocks[0].ops[0].FindAttr("code")->integers);
  return {MapSource(fusion.value, type), MapSource(fusion.gradients, type)};
}

TEST(FusedSource, HasNothingOfAProgramsStrings) {
  const std::vector<KernelSource> tame = Sources("a", kFloat32);
  const std::vector<KernelSource> wild = Sources("\"; */ }\n#error {0}\n", kFloat32);
  EXPECT_THAT(tame[0].text, testing::HasSubstr("Erf("));
  for (size_t k = 0; k < tame.size(); ++k) EXPECT_EQ(wild[k].text, tame[k].text);
}

#ifdef LODFLOW_HAS_NVRTC
TEST(FusedSource, Compiles) {
  for (const auto& [type, architecture] : {std::pair(kFloat32, 90), std::pair(kFloat64, 75)}) {
    for (const KernelSource& source : Sources("a", type)) {
      EXPECT_THAT(CompileKernel(source, architecture),
                  testing::HasSubstr(".text._ZN7lodflow9generated3Map"));
    }
  }
}
#endif

}  // namespace
}  // namespace lodflow::test
