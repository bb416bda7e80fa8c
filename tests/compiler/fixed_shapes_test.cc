// The passes for feeds of fixed shapes, and the fusion of convolutions.
#include <gmock/gmock.h>

#include "api/specialized_plans.h"
#include "compiler/pipeline.h"
#include "framework/analysis/verify.h"
#include "framework/origin.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/simd_targets.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using testing::ElementsAre;

ProgramDesc Imported(std::string_view script, const Batch& feeds) {
  ProgramDesc program = Script(script, feeds, kFloat32);
  program.blocks[0].ops.back().SetAttr(kStandsFor, "a node");
  Verify(program);
  return program;
}

// The operators that compute y, after it is checked against the plain path.
Names Specialized(std::string_view script, const Batch& feeds) {
  const ProgramDesc program = Imported(script, feeds);
  EXPECT_TENSOR(Model(program).Run({"y"})(feeds)["y"],
                Model(program, {.optimize = false}).Run({"y"})(feeds)["y"], 1e-5);
  CompileRequest request = {.goal = {{"y"}}, .on_host = true};
  for (const auto& [name, tensor] : feeds) {
    request.feeds[name] = 0;
    request.fixed_feeds[name] = tensor;
    if (IsFloat(tensor.dtype())) request.fixed_feeds[name].DropMemory();
  }
  const CompiledProgram compiled = Compile(program, request);
  Names types;
  for (const OpDesc& op : compiled.program.blocks[0].ops) types.push_back(op.type);
  return types;
}

LoDTensor Floats(const Dims& dims, int seed = 1) { return As(kFloat32, Noise(dims, seed)); }

TEST(FixedShapes, ArithmeticOnShapesAndCopiesBecomeOneOperator) {
  const std::string_view script = R"(
      s = shape(x); n = slice(s, axes=[0], starts=[0], ends=[1])
      rest = assign_value(shape=[2], dtype=2, int32_values=[-1, 3]); t = concat([n rest])
      a = reshape(x, Shape=t); b = transpose(a, axis=[2, 0, 1])
      c = pad(b, paddings=[0, 0, 1, 0, 0, 0]); d = concat([c b], axis=1); y = exp(d))";
  EXPECT_THAT(Specialized(script, {{"x", Floats({2, 6})}}), ElementsAre("@copy", "exp"));
}

TEST(FixedShapes, ABranchOnAConstantIsInlinedOrDropped) {
  const std::string_view script = R"(
      one = fill_constant(shape=[1], dtype=3, value=1); c = equal(k, one); y = exp(x)
      conditional_block(c, is_scalar_condition=true) {
        y = tanh(y)
      }
      z = assign(y))";
  const auto with = [&](std::string_view k) {
    return Specialized(script, {{"x", Floats({3})}, {"k", Dense(k, kInt64)}});
  };
  EXPECT_THAT(with("[1]"), ElementsAre("exp", "tanh"));
  EXPECT_THAT(with("[2]"), ElementsAre("exp"));
}

TEST(FixedShapes, ACopyReadsItsSourceBeforeALoopChangesIt) {
  const std::string_view script = R"(
      h = exp(x); old = transpose(h, axis=[1, 0])
      i = fill_constant(shape=[1], dtype=3, value=0); more = less_than(i, k)
      while(more) {
        h = tanh(h); i = increment(i); more = less_than(i, k)
      }
      y = elementwise_sub(h, old))";
  EXPECT_THAT(Specialized(script, {{"x", Floats({2, 2})}, {"k", Dense("[2]", kInt64)}}),
              testing::Contains("while"));
}

TEST(FixedShapes, OnlyTheFirstShapesAndThoseThatKeepComingGetAPlan) {
  const auto batch = [](int64_t rows) { return Batch{{"x", Floats({rows, 2})}}; };
  const auto program = std::make_shared<const ProgramDesc>(Imported("y = exp(x)", batch(1)));
  Executor executor({});
  std::vector<int64_t> prepared;
  SpecializedPlans plans(program, [&](const Batch& fixed) {
    prepared.push_back(fixed.at("x").dims()[0]);
    return executor.Prepare(*program, {"x"}, {"y"});
  });
  for (int64_t rows = 1; rows < 3000; ++rows)
    EXPECT_EQ(plans.For(batch(rows % 1500)) != nullptr, rows % 1500 == 1);
  for (int call = 0; call < 20; ++call) plans.For(batch(7));
  EXPECT_THAT(prepared, ElementsAre(1, 7));
}

// Each of the CPU's kernels, against the im2col form that float64 takes.
TEST(FusedConvolution, AgreesWithFloat64OnEveryInstructionSet) {
  struct Shape {
    Dims x, w;
    const char* attrs;
  };
  const Shape shapes[] = {
      {{2, 3, 5, 40}, {7, 3, 2, 3}, "strides=[2, 1], paddings=[1, 0, 2, 1], dilations=[1, 2]"},
      {{1, 2, 1, 2100}, {13, 2, 1, 5}, "strides=[1, 3]"},
      {{2, 4, 3, 3}, {4, 1, 3, 3}, "groups=4, paddings=[1, 1]"},
      {{30, 4, 1, 5}, {18, 2, 1, 3}, "groups=2, strides=[1, 2]"},
      {{1, 16, 19, 32}, {32, 16, 3, 3}, "paddings=[1, 1], dilations=[2, 1]"}};
  for (const Shape& shape : shapes) {
    const std::string script = Format("c = conv2d(x, w, b, {}); y = leaky_relu(c)", shape.attrs);
    const Batch doubles = {
        {"x", Noise(shape.x, 1)}, {"w", Noise(shape.w, 2)}, {"b", Noise({shape.w[0]}, 3)}};
    const Batch expected = WithReal(kFloat32, Model(Script(script, doubles)).Run({"y"})(doubles));
    const Batch floats = WithReal(kFloat32, doubles);
    EXPECT_THAT(Specialized(script, floats), ElementsAre("@fused_conv2d"));
    OnEachSimdTarget([&] {
      const Model model(Script(script, floats, kFloat32), {.threads = 2});
      EXPECT_TENSOR(model.Run({"y"})(floats)["y"], expected.at("y"), 2e-5) << shape.attrs;
    });
  }
}

}  // namespace
}  // namespace lodflow::test
