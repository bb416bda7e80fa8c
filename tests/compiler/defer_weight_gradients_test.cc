#include "compiler/passes/defer_weight_gradients.h"

#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "framework/autodiff/backward.h"
#include "tests/support/both_paths.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"

namespace lodflow::test {
namespace {

// A loop that is no dynamic RNN, so that it stays a `while`. It takes `n` steps.
std::string Counted(std::string_view step, std::string_view i = "i") {
  return Format(R"(
      {1} = fill_constant(shape=[1], dtype=3, force_cpu=true)
      more{1} = less_than({1}, n, force_cpu=true)
      while(more{1}) {{
        {0}
        {1} = increment({1})
        more{1} = less_than({1}, n, force_cpu=true)
      }}
  )",
                step, i);
}

ProgramDesc Program(const std::string& loop, const Batch& feeds) {
  return Script("param w; param b; y = assign(x)\n" + loop, feeds);
}

Batch Feeds(int steps, int64_t rows = 4) {
  return {{"x", Noise({rows, 3}, 1)},
          {"w", Noise({3, 3}, 2)},
          {"b", Noise({3}, 3)},
          {"ids", Column("[2, 0, 2, 1]", kInt64)},
          {"n", Dense(Format("[{}]", steps), kInt64)}};
}

int64_t Deferred(ProgramDesc program) {
  Verify(program);
  MakeNamesUnique(program);
  AppendBackward(program, {.loss = "y", .wanted = {"w"}, .feeds = NamesOf(Feeds(0))});
  DeferWeightGradients(program);
  int64_t count = 0;
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    count += op.type == "@multiply_factors" ? 1 : 0;
  });
  return count;
}

class DeferredGradients : public OnEachPlace {};
ON_EACH_PLACE(DeferredGradients);

TEST_P(DeferredGradients, AgreeWithThePlainPath) {
  const std::string layer = "p = mul(y, w); q = elementwise_add(p, b); y = tanh(q)";
  const std::pair<std::string, int> loops[] = {
      {Counted(layer), 1},
      {Counted("y = fc(y, w, b, activation_type=tanh)"), 1},
      {Counted("y = mul(y, w); y = mul(y, w)") + "y = mul(y, w)", 2},
      {Counted("p = mul(w, w); y = mul(y, p)"), 1},
      {Counted("e = lookup_table(w, ids, is_sparse=true); p = mul(y, w); y = sum([p e])"), 1},
      {Counted("c = reshape(y, shape=[2, 2, 3]); p = mul(c, w, x_num_col_dims=2)\n"
               "y = reshape(p, shape=[4, 3])"),
       1},
      {Counted(Counted(layer, "j")), 1},
      {Counted("v = sin(w)" + Counted("p = mul(y, v); y = tanh(p)", "j")), 1},
      {Counted("v = sin(w); y = mul(y, v)"), 0},
      {"v = assign(w)" + Counted("y = mul(y, v); v = sin(v)"), 0},
  };
  for (const auto& [loop, deferred] : loops) {
    SCOPED_TRACE(loop);
    const ProgramDesc program = Program(loop, Feeds(0));
    EXPECT_EQ(Deferred(program), deferred);
    for (const int steps : {0, 1, 3}) {
      SCOPED_TRACE(steps);
      ExpectBothPathsAgree(program, Feeds(steps), {"x", "w", "b"}, place(), 1e-12);
      ExpectBothPathsAgree(program, Feeds(steps), {"w"}, place(), 1e-12);
    }
  }
  ExpectBothPathsAgree(Program(Counted(layer), Feeds(0)), Feeds(2, 0), {"w"}, place(), 0);
}

TEST_P(DeferredGradients, TakeStepsOfAnySize) {
  Batch feeds = Feeds(3);
  ExpectBothPathsAgree(
      Program(Counted("p = mul(y, w); q = tanh(p); y = concat([q x], axis=0)"), feeds), feeds,
      {"w"}, place(), 1e-12);

  // Three steps of 25 MB are too much to join at once.
  feeds = Feeds(3, 3000);
  feeds["w"] = Noise({3, 1024}, 2);
  ExpectBothPathsAgree(Program(Counted("p = mul(y, w); m = reduce_mean(p, dim=[1], keep_dim=true)\n"
                                       "y = elementwise_add(y, m)"),
                               feeds),
                       feeds, {"w"}, place(), 1e-10);
}

TEST(DeferWeightGradients, AllocatesNothingOnceWarm) {
  const Model model(Program(Counted("y = mul(y, w)"), Feeds(0)), {.threads = 1});
  ExpectWarmRunAllocatesNothing(model.Differentiate("y", {"w@GRAD"}), Feeds(5));
}

}  // namespace
}  // namespace lodflow::test
