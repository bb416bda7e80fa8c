#include <random>

#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/sanitizers.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// The fetches, printed one after another.
std::string Gradients(const std::string& script, const Batch& feeds, const Names& fetches) {
  std::vector<LoDTensor> results;
  Model(Script(script, feeds)).Differentiate("loss", fetches).Run(feeds, results);
  return Join(results, " ");
}

Batch ThreeAndTwo() { return {{"x", Dense("[3]")}, {"w", Dense("[2]")}}; }

TEST(Backward, StopGradientBlocksWhatIsUpstreamButCanBeFetched) {
  const std::string script =
      "stop h; stop x; h = elementwise_mul(x, w); s = square(h); loss = sum([s w x])";
  EXPECT_EQ(Gradients(script, ThreeAndTwo(), {"w@GRAD"}), "[1]");
  EXPECT_EQ(Gradients(script, ThreeAndTwo(), {"w@GRAD", "h@GRAD", "x@GRAD"}), "[1] [12] [1]");
}

TEST(Backward, AGradientThatNothingReachesIsZero) {
  const Batch feeds = {{"x", Dense("[3]")}, {"unused", Seqs("[[1], [2]]")}};
  EXPECT_EQ(Gradients("dead = exp(x); loss = square(x)", feeds,
                      {"unused@GRAD", "dead@GRAD", "loss@GRAD"}),
            "[[0], [0]] [0] [1]");
}

TEST(Backward, AnOverwrittenVariableGivesTheGradientOfItsFirstValue) {
  EXPECT_EQ(
      Gradients("h = elementwise_mul(x, w); h = square(h); x = scale(h, scale=2); loss = assign(x)",
                ThreeAndTwo(), {"h@GRAD", "x@GRAD"}),
      "[24] [48]");
}

TEST(Backward, AVariableMadeInBranchesGivesTheGradientOfItsLastValue) {
  Batch feeds = ThreeAndTwo();
  feeds["yes"] = Dense("[false]", kBool);
  EXPECT_EQ(Gradients(R"(no = logical_not(yes)
                         conditional_block(Cond=yes, is_scalar_condition=true) { y = assign(x) }
                         conditional_block(Cond=no, is_scalar_condition=true) { y = assign(w) }
                         loss = square(y))",
                      feeds, {"y@GRAD", "x@GRAD", "w@GRAD"}),
            "[4] [0] [4]");
}

TEST(Backward, TiesAndKinksFollowTheSpecification) {
  const Batch feeds = {{"x", Seqs("[[0, 0]]")}, {"y", Column("[0, 0]")}};
  EXPECT_EQ(
      Gradients(
          "a = elementwise_max(x, y); b = elementwise_min(x, y); r = relu(x); loss = sum([a b r])",
          feeds, {"x@GRAD", "y@GRAD"}),
      "[[0, 0]] [2, 2]");
  EXPECT_EQ(Gradients("loss = sequence_pool(x, pooltype=MAX)", feeds, {"x@GRAD"}), "[[1, 0]]");
}

TEST(Backward, ReplacesTheGradientsThatAProgramWasSavedWith) {
  const std::string script =
      R"(param w; loss = elementwise_mul(x, w); w@GRAD = fill_any_like(w, value=100)
                                w = sgd(w, w@GRAD, x))";
  EXPECT_EQ(Gradients(script, ThreeAndTwo(), {"w@GRAD", "w"}), "[3] [2]");
}

TEST(Backward, NamesWhatItCannotDifferentiate) {
  const Batch feeds = {{"x", Dense("[3]")}, {"i", Dense("[1]", kInt64)}};
  EXPECT_ERROR(Gradients("loss = exp(x)", feeds, {"i@GRAD"}), "'i' is not a floating-point tensor");
  EXPECT_ERROR(Gradients("loss = exp(x)", feeds, {"typo@GRAD"}), "'typo'", "no such variable");
  EXPECT_ERROR(Gradients("loss = tanh_grad(x, x)", feeds, {"x@GRAD"}), "operator 0",
               "tanh_grad cannot be differentiated");
}

// Programs that overwrite a few variables and an array, in nested loops and branches.
class RandomProgram {
 public:
  explicit RandomProgram(unsigned seed) : random_(seed) {}

  std::string Write() {
    return "inputs = sum([a b c d]); list = write_to_array(X=a, I=k0); list = write_to_array(X=b, "
           "I=k1)\n" +
           Block(0) + "all = tensor_array_to_tensor(list); m = mean(all); loss = elementwise_add(" +
           Variable() + ", m)";
  }

 private:
  unsigned Below(unsigned limit) { return random_() % limit; }
  std::string Variable() { return {"abcd"[Below(4)]}; }
  std::string Index(unsigned limit) { return Format("k{}", Below(limit)); }

  std::string Block(int depth) {
    std::string script;
    for (unsigned count = 2 + Below(4); count > 0; --count) script += Statement(depth) + "\n";
    return script;
  }

  std::string Statement(int depth) {
    const std::string x = Variable();
    const std::string y = Variable();
    const std::string z = Variable();
    const std::string local = Format("t{}", next_local_++);
    switch (Below(depth < 3 ? 12 : 9)) {
      case 0:
        return Format("{} = tanh({})", x, y);
      case 1:
        return Format("{} = elementwise_mul({}, {})", x, y, z);
      case 2:
        return Format("{0} = sum([{2} {3} {2}]); {1} = softsign({0})", local, x, y, z);
      case 3:
        return Format("{} = assign({})", x, y);
      case 4:
        return Format("{} = fill_any_like({}, value=0.5)", x, y);
      case 5:
        return Format("list = write_to_array(X={}, I={})", x, Index(2));
      case 6:
        return Format("{} = read_from_array(X=list, I={})", x, Index(2));
      case 7:
        return Format("{0} = concat([{2} {3}]); [{1} {2}] = split({0}, num=2)", local, x, y, z);
      case 8:
        return Format("[{} {}] = select_output({}, {})", x, y, z, Index(2));
      case 9: {
        const std::string other = Index(2);
        return Format(
            "{0} = equal(k0, {1}); conditional_block(Cond={0}, is_scalar_condition=true) {{\n{2}}}",
            local, other, Block(depth + 1));
      }
      default: {
        const std::string limit = Index(3);
        return Format(
            "{0} = assign(k0); {0}c = less_than({0}, {1}); while({0}c) {{\n{2}{0} = "
            "increment({0}); {0}c = less_than({0}, {1}) }}",
            local, limit, Block(depth + 1));
      }
    }
  }

  std::mt19937 random_;
  int next_local_ = 0;
};

class BackwardOn : public OnEachPlace {};
ON_EACH_PLACE(BackwardOn);

TEST_P(BackwardOn, RandomProgramsMatchFiniteDifferences) {
  const Batch feeds = {{"a", Noise({2}, 1)},         {"b", Noise({2}, 2)},
                       {"c", Noise({2}, 3)},         {"d", Noise({2}, 4)},
                       {"k0", Dense("[0]", kInt64)}, {"k1", Dense("[1]", kInt64)},
                       {"k2", Dense("[2]", kInt64)}};
  for (unsigned seed = 0; seed < 400 && !HasFailure(); seed += TrialStride()) {
    const std::string script = RandomProgram(seed).Write();
    SCOPED_TRACE(script);
    const ProgramDesc program = Script(script, feeds);
    // Asking for fewer gradients leaves other variables out of the backward pass.
    const Names wanted = seed % 2 == 0 ? RealFeeds(feeds) : Names{"a"};
    const Batch expected = FiniteDifferences(program, feeds, "loss", wanted);
    Batch results =
        Model(program, {.place = place()}).Differentiate("loss", NamesOf(expected))(feeds);
    for (const auto& [name, value] : expected) EXPECT_TENSOR(results[name], value, 1e-6) << name;
  }
}

}  // namespace
}  // namespace lodflow::test
