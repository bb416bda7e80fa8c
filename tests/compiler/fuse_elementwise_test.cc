#include "compiler/passes/fuse_elementwise.h"

#include <random>

#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "framework/registry.h"
#include "tests/support/both_paths.h"
#include "tests/support/gradients.h"
#include "tests/support/sanitizers.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

Batch Feeds() {
  const LoD lod = LoD::FromLengths({{2, 0, 3}});
  return {{"x", Noise({5, 3}, 1, lod)},
          {"u", Noise({5, 3}, 2)},
          {"b", Noise({3}, 3)},
          {"h0", Noise({3, 3}, 4)},
          {"ids", Column("[1, 0]", kInt64)}};
}

// The elementwise operators that are left, with each group in brackets.
std::string Groups(ProgramDesc program, const NameSet& kept = {}) {
  Verify(program);
  MakeNamesUnique(program);
  FuseElementwise(program, kept);
  Names found;
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    const Attribute* types = op.FindAttr("types");
    found.push_back(types != nullptr ? Format("[{}]", Join(types->strings, " ")) : op.type);
  });
  return Join(found, " ");
}

std::string Groups(const std::string& script, const NameSet& kept = {}) {
  return Groups(Script(script + "; param b", Feeds()), kept);
}

TEST(FuseElementwise, JoinsWhatOnlyItsLastOperatorLeaves) {
  const std::string chain = "p = exp(x); q = tanh(p); y = abs(q)";
  EXPECT_EQ(Groups(chain), "[exp tanh abs]");
  EXPECT_EQ(Groups(chain, {"p"}), "exp [tanh abs]");
  EXPECT_EQ(Groups(chain + "; z = mean(q)"), "[exp tanh] abs mean");
  EXPECT_EQ(Groups(chain + "; stop q"), "[exp tanh] abs");
  EXPECT_EQ(Groups(chain + "; param p"), "exp [tanh abs]");
  EXPECT_EQ(Groups("p = exp(x); m = mean(x); q = sin(p); y = elementwise_mul(p, q)"),
            "mean [exp sin elementwise_mul]");
  EXPECT_THAT(Groups(Rnn("s = elementwise_add(xt, h); next = tanh(s); out = assign(next)")),
              testing::HasSubstr("[elementwise_add tanh]"));
}

TEST(FuseElementwise, RespectsOverwrittenVariables) {
  EXPECT_EQ(Groups("p = exp(x); x = softmax(x); y = tanh(p)"), "exp softmax tanh");
  EXPECT_EQ(Groups("p = exp(x); p = sin(p); y = tanh(p)"), "exp sin tanh");
  EXPECT_EQ(Groups("p = exp(x); x = tanh(p)"), "[exp tanh]");
}

TEST(FuseElementwise, LeavesWhatItCannotStandFor) {
  EXPECT_EQ(Groups("p = scale(ids); y = scale(p)"), "scale scale");
  EXPECT_EQ(Groups("p = scale(ids); q = scale(p); ids = assign(x)"), "scale scale assign");
  EXPECT_EQ(Groups("p = sign(x); y = tanh(p)"), "sign tanh");
  EXPECT_EQ(Groups("m = mean(x); p = scale(x, ScaleTensor=m); y = tanh(p)"), "mean scale tanh");
  EXPECT_EQ(Groups("p = exp(b); y = elementwise_add(x, p)"), "exp elementwise_add");
  EXPECT_EQ(Groups("x@GRAD = assign(x); g = assign(x@GRAD); p = scale(g); y = scale(p)"),
            "assign assign scale scale");
}

TEST(FuseElementwise, CannotBeFedBack) {
  ProgramDesc program = Script("p = exp(x); y = tanh(p)", Feeds());
  Verify(program);
  FuseElementwise(program, {});
  EXPECT_TRUE(UnknownOperators(program).empty());
  EXPECT_THAT(OperatorTypes(), testing::Not(testing::Contains("@fused")));
  EXPECT_ERROR(Verify(program), "'@fused' is internal");
}

class FusedOperators : public OnEachPlace {};
ON_EACH_PLACE(FusedOperators);

// Statements over the variables in `pool`, which end by writing `result`. Values stay moderate.
std::string RandomStatements(std::mt19937& random, Names pool, const std::string& result) {
  const Names unary = {"tanh({})", "sigmoid({})",    "relu({})",
                       "abs({})",  "sin({})",        "softsign({})",
                       "gelu({})", "leaky_relu({})", "softplus({})",
                       "sign({})", "assign({})",     "scale({}, scale=-0.7, bias=0.2)"};
  const Names binary = {"elementwise_add({}, {})",         "elementwise_sub({}, {})",
                        "elementwise_mul({}, {})",         "elementwise_max({}, {})",
                        "elementwise_min({}, {}, axis=0)", "elementwise_mul({}, b, axis=1)",
                        "elementwise_sub(b, {})",          "elementwise_add({}, one)"};
  const auto any = [&](const Names& names) { return names[random() % names.size()]; };
  std::string script;
  std::string last = pool[0];
  for (int n = 0, count = 3 + static_cast<int>(random() % 12); n < count; ++n) {
    const std::string x = random() % 4 == 0 ? any(pool) : last;
    const std::string y = any(pool);
    const std::string call = Format(any(random() % 2 == 0 ? unary : binary), x, y);
    last = random() % 10 == 0 ? any(pool) : pool.emplace_back(Format("{}{}", result, n));
    script += Format("{} = {}; ", last, call);
    if (random() % 30 == 0) script += Format("stop {}; ", last);
  }
  return script + Format("{} = elementwise_mul({}, {})\n", result, pool[0], last);
}

TEST_P(FusedOperators, AgreeWithThePlainPathOnRandomPrograms) {
  // On a GPU, each group is compiled.
  const int programs = place().is_host() ? 200 / TrialStride() : 24;
  int fused = 0;
  for (int seed = 0; seed < programs; ++seed) {
    std::mt19937 random(seed);
    const DataType real = seed % 2 == 0 ? kFloat32 : kFloat64;
    const bool loop = seed % 3 == 0;
    const std::string script =
        "param b; param one; inputs = sum([x u]); narrow = assign(column); " +
        (loop ? Rnn(RandomStatements(random, {"xt", "h"}, "s") + "next = tanh(s); out = sin(next)")
              : RandomStatements(random, {"x", "u", "column"}, "y"));
    SCOPED_TRACE(script);
    const LoD lod = LoD::FromLengths({{seed % 7, 0, seed % 5 * 9}});
    const int64_t rows = lod.NumRows();
    const int64_t width = 2 + random() % 40;
    const Batch feeds = WithReal(real, {{"x", Noise({rows, width}, 1, lod)},
                                        {"u", Noise({rows, width}, 2)},
                                        {"column", Noise({rows, 1}, 3)},
                                        {"h0", Noise({3, width}, 4)},
                                        {"b", Noise({width}, 5)},
                                        {"one", Noise({1}, 6)}});
    const ProgramDesc program = Script(script, feeds, real);
    fused += Groups(program, {"y"}).find('[') != std::string::npos ? 1 : 0;
    Names wanted = {"x", "u", "column", "h0", "b", "one"};
    std::erase_if(wanted,
                  [&](const std::string& name) { return name != "x" && random() % 3 == 0; });
    ExpectBothPathsAgree(program, feeds, wanted, place(), real == kFloat32 ? 2e-4 : 1e-11);
  }
  EXPECT_GT(fused, programs * 2 / 3);
}

TEST_P(FusedOperators, BroadcastAsEachMemberWould) {
  const Batch feeds = {{"x", Noise({3, 3, 3}, 1)}, {"m", Noise({3, 3}, 2)},
                       {"v", Noise({3}, 3)},       {"tall", Noise({3, 1, 1}, 4)},
                       {"row", Noise({1, 3}, 5)},  {"s", Noise({1, 3}, 6, {{0, 1}})}};
  for (const char* script : {
           R"(p = elementwise_mul(x, v, axis=0); q = elementwise_add(p, v, axis=1)
              y = elementwise_mul(q, v))",
           "p = elementwise_mul(x, m, axis=0); y = elementwise_sub(m, p)",
           "p = elementwise_mul(tall, row); y = elementwise_add(p, tall, axis=1)",
           // These two are stretched only in a run, where `s` also loses its LoD.
           "p = exp(row); y = elementwise_mul(m, p)",
           "p = exp(s); q = elementwise_div(p, m); y = tanh(q)",
           "p = exp(m); q = elementwise_mul(x, p, axis=0); r = sin(q); y = elementwise_add(r, p)",
       }) {
    SCOPED_TRACE(script);
    const ProgramDesc program = Script(script, feeds);
    EXPECT_THAT(Groups(program), testing::HasSubstr("["));
    ExpectBothPathsAgree(program, feeds, NamesOf(feeds), place(), 1e-12);
  }
}

TEST_P(FusedOperators, SplitAGroupThatIsTooLarge) {
  Batch feeds = {{"y0", Noise({4, 5}, 0)}};
  std::string script;
  for (int n = 1; n <= 150; ++n) {
    feeds[Format("w{}", n)] = Noise({4, 5}, n);
    script +=
        Format(n <= 20 ? "y{0} = elementwise_add(y{1}, w{0}); " : "y{0} = sin(y{1}); ", n, n - 1);
  }
  const ProgramDesc program = Script(script + "y = tanh(y150)", feeds);
  EXPECT_GE(std::ranges::count(Groups(program), '['), 4);
  ExpectBothPathsAgree(program, feeds, {"y0", "w1", "w7", "w20"}, place(), 1e-12);
}

TEST_P(FusedOperators, ComplainAsTheirMembersWould) {
  Batch feeds = {{"a", Seqs("[[1], [2]]")}, {"c", Seqs("[[1, 2]]")}};
  ProgramDesc program = Script("p = exp(a); q = elementwise_add(p, c); y = tanh(q)", feeds);
  for (const bool optimize : {true, false}) {
    EXPECT_ERROR(Model(program, {.place = place(), .optimize = optimize}).Predict({"y"})(feeds),
                 "block 0, operator 1 (elementwise_add)",
                 "the sequences of input X ('p') and input Y ('c') do not line up");
  }

  feeds["a"] = Seqs("[[[1, 2]]]");
  feeds["c"] = Seqs("[[[1, 2, 3]]]");
  for (const char* name : {"a", "c"}) program.blocks[0].FindVar(name)->dims = {kUnknown, kUnknown};
  EXPECT_ERROR(Model(program, {.place = place()}).Predict({"y"})(feeds),
               "block 0, operator 1 (elementwise_add)",
               "the shapes [1, 2] and [1, 3] do not broadcast", "'c'");
}

TEST(FuseElementwise, AllocatesNothingOnceWarm) {
  const Batch feeds = WithReal(kFloat32, Feeds());
  const Model model(
      Script("p = elementwise_add(x, b, axis=1); q = tanh(p); y = elementwise_mul(q, u)", feeds),
      {.threads = 1});
  ExpectWarmRunAllocatesNothing(model.Differentiate("y", {"y", "x@GRAD", "b@GRAD"}), feeds);
}

}  // namespace
}  // namespace lodflow::test
