// Compiling needs no GPU.
#ifdef LODFLOW_HAS_NVRTC

#include "platform/codegen/cuda/runtime_kernels.h"
#include "platform/codegen/expression_code.h"
#include "tests/support/environment.h"
#include "tests/support/scoped_setting.h"

namespace lodflow::test {
namespace {

using testing::HasSubstr;

const KernelSource kSmall = {"__global__ void Small(int* p) { *p = 1; }"};

class Nvrtc : public testing::Test {
 protected:
  std::vector<Path> Entries() const {
    return {std::filesystem::directory_iterator(scratch / "cache"), {}};
  }

  const Scratch scratch;
  const ScopedSetting cache{"LODFLOW_CACHE", scratch / "cache"};
};

TEST_F(Nvrtc, CompilesEveryOpcodeAndEmbeddedHeader) {
  Symbol all = Symbol::Input(0) + Symbol(NAN) * Symbol(-HUGE_VAL);
  for (int n = static_cast<int>(Opcode::kAdd); n <= static_cast<int>(Opcode::kRound); ++n) {
    std::vector<Symbol> operands(Expression::Arity(static_cast<Opcode>(n)), Symbol::Input(0));
    operands[0] = all;
    all = Symbol(static_cast<Opcode>(n), operands);
  }
  const std::string place[] = {"*p"};
  for (const char* type : {"float", "double"}) {
    const std::string text = Format(R"(
        #include "operators/recurrent/engine/cuda/cluster_kernel.h"
        #include "operators/recurrent/engine/cuda/fast_gate.h"
        #include "operators/recurrent/engine/cuda/grid_kernel.h"
        #include "platform/codegen/cuda/runtime_math.h"
        using namespace lodflow::generated;
        template <class T> __global__ void All(T* p) {{ {0} }}
        template __global__ void All({1}*);)",
                                    PrintStatements(Expression(all), place, place), type);
    EXPECT_THAT(CompileKernel({text}, 90), HasSubstr(".text._Z3All"));
  }
}

TEST_F(Nvrtc, CompilesOnlyWhatTheDiskLacks) {
  const std::string code = CompileKernel(kSmall, 90);
  const Path entry = Entries().at(0);
  // An entry that was compiled again would be a new file.
  create_hard_link(entry, scratch / "first");
  EXPECT_EQ(CompileKernel(kSmall, 90), code);
  EXPECT_TRUE(equivalent(entry, scratch / "first"));

  const auto size = file_size(entry);
  resize_file(entry, size - 100);
  EXPECT_EQ(CompileKernel(kSmall, 90), code);
  EXPECT_EQ(file_size(entry), size);

  EXPECT_NE(CompileKernel(kSmall, 80), code);
  EXPECT_EQ(Entries().size(), 2U);
}

TEST_F(Nvrtc, ServesAGpuThatIsNewerThanItself) {
  EXPECT_EQ(CompileKernel(kSmall, 99), CompileKernel(kSmall, 90));
  EXPECT_THAT(CompileKernel(kSmall, 990), HasSubstr(".visible .entry _Z5Small"));
  EXPECT_ERROR(CompileKernel(kSmall, 20), "as old as sm_20");
}

TEST_F(Nvrtc, NeedsNoCache) {
  scratch.Write("cache", "not a folder");
  EXPECT_THAT(CompileKernel(kSmall, 90), HasSubstr(".text._Z5Small"));
}

TEST_F(Nvrtc, ReportsTheCompilersMessage) {
  EXPECT_ERROR(CompileKernel({"__global__ void K() { missing(); }"}, 90), "\"missing\"");
}

}  // namespace
}  // namespace lodflow::test

#endif
