// Steps that are affine and elementwise in their states become parallel scans, however they are
// written, with the results of the plain path.
#include <cmath>

#include "tests/support/both_paths.h"
#include "tests/support/dice.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/loop_writer.h"
#include "tests/support/sanitizers.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// All gates keep the states about as large as the inputs, over any number of steps.
class RandomAffineStep {
 public:
  explicit RandomAffineStep(uint64_t seed)
      : dice_(seed),
        loop_({.reversed = dice_.OneIn(3)}),
        width_(dice_.Among({1, 3, 16, 37, 128, 530, 640})) {}

  LoopProgram Program() {
    using Start = LoopWriter::Start;
    const int64_t count = dice_.Between(1, 3);
    const Term joined = loop_.Input(2 * width_ + 1);
    inputs_ = loop_.Call({width_, 1, width_},
                         Format("split({}, sections=[{} 1 {}], axis=1)", joined, width_, width_));
    inputs_.push_back(loop_.Input(width_));
    while (std::ssize(states_) < count) {
      states_.push_back(
          loop_.State(width_, dice_.Among({Start::kGiven, Start::kGivenRanked, Start::kConstant,
                                           Start::kConstantIfRunning})));
    }
    for (const Term& state : states_) {
      const Term next = Blend(state, Affine(2));
      loop_.Update(state, next);
      const Term outputs[] = {
          next, state, Tanh(next) * Given(), Product(next, 2),
          loop_.Call(1, Format("reduce_mean({}, dim=[1], keep_dim=true)", next))};
      dice_.OneIn(4) ? loop_.FinalOutput(next) : loop_.Output(dice_.Among(outputs));
    }
    const int64_t longest = width_ > 100 ? 70 : 300;
    return loop_.Finish({{0, 5, longest, 1, 0, 33}, {16, 8, 17}, {0, 0}});
  }

 private:
  // A value that depends on no state, from -1 to 1.
  Term Given() {
    switch (dice_.Between(0, 5)) {
      case 0:
        return loop_.Weight({width_});
      case 1:
        return loop_.Static(width_);
      case 2:
        return Tanh(Product(inputs_.back(), width_));
      default:
        return dice_.Among(inputs_);
    }
  }
  Term Rows() { return inputs_.back() * Given(); }
  Term Gate() { return Sigmoid(Scaled(dice_.OneIn(4) ? inputs_[1] : Rows(), 3)); }

  // Between the two, in one of the ways that people write it.
  Term Blend(const Term& a, const Term& b) {
    const Term gate = Gate();
    switch (dice_.Between(0, 4)) {
      case 0:
        return a * gate + b * Scaled(gate, -1, 1);
      case 1:
        return a - (a - b) * gate;
      case 2:
        return (a * gate + b) / Scaled(gate, 1, 1);
      case 3:
        return loop_.Call(width_, Format("sum([{} {}])", Scaled(a, 0.5), Scaled(b * gate, -0.5)));
      default:
        const Term reset = loop_.Call(width_, Format("less_than({}, {})", inputs_[0], inputs_[2]));
        return loop_.Call(width_, Format("where({}, {}, {})", b, a, reset));
    }
  }

  Term Affine(int depth) {
    if (depth == 0 || dice_.OneIn(2)) return dice_.OneIn(3) ? dice_.Among(states_) : Rows();
    const Term first = Affine(depth - 1);
    return Blend(first, Affine(depth - 1));
  }

  Dice dice_;
  LoopWriter loop_;
  int64_t width_;
  std::vector<Term> inputs_;
  std::vector<Term> states_;
};

void ExpectParallelScan(const LoopProgram& loop, Place place, DataType real) {
  SCOPED_TRACE(loop.script);
  const LoopReport report = ReportsOn(loop).at(0);
  ASSERT_EQ(report.path, LoopReport::Path::kParallelScan) << report.obstacle;
  EXPECT_EQ(DifferenceFromPlainPath(loop, place, real), "");
}

TEST(RandomAffineSteps, MatchThePlainPath) {
  for (int seed = 0; seed < 60; seed += TrialStride()) {
    SCOPED_TRACE(seed);
    ExpectParallelScan(RandomAffineStep(seed).Program(), Place::Cpu(),
                       seed % 4 == 0 ? kFloat64 : kFloat32);
  }
}

// Each seed has kernels to compile, so it is a test of its own, which any shard can take.
class RandomAffineStepsOnGpu : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomAffineStepsOnGpu, testing::Range(0, 16),
                         [](const auto& test) { return Format("{}_cuda", test.param); });

TEST_P(RandomAffineStepsOnGpu, MatchThePlainPath) {
  SKIP_WITHOUT(Place::Cuda());
  ExpectParallelScan(RandomAffineStep(GetParam()).Program(), Place::Cuda(),
                     GetParam() % 8 == 0 ? kFloat64 : kFloat32);
}

class LinearScans : public OnEachPlace {
 protected:
  // The step's input has the pieces p, q and r, and the weight `a` has the shape of a state.
  static LoopProgram Loop(const std::string& step, const Dims& state, const Dims& pieces) {
    const std::string script =
        "param a\n" +
        Rnn(Format("[p q r] = split(xt, sections=[{}], axis=1)\n{}", Join(pieces, " "), step));
    std::vector<Batch> batches;
    for (const Lengths& lengths : {Lengths{3, 0, 140, 17}, Lengths{0}}) {
      const LoD lod = LoD::FromLengths({lengths});
      Dims first = {std::ssize(lengths)};
      for (const int64_t size : state) first.push_back(size);
      batches.push_back({{"x", Noise({lod.NumRows(), pieces[0] + pieces[1] + pieces[2]}, 1, lod)},
                         {"h0", Noise(first, 2)},
                         {"a", Noise(state, 3)}});
    }
    return {script, batches, {"y"}, {"y"}, {"x", "h0", "a"}};
  }
  // The step reads it from the array `zs`, and updates it to `z1`.
  static void AddSmallerState(LoopProgram& loop) {
    loop.script.insert(loop.script.find("steps = while"), R"(
        z0 = reduce_mean(h0, dim=[2], keep_dim=true); zr = reorder_lod_tensor_by_rank(z0, table)
        zs = write_to_array(X=zr, I=zero)
        )");
    loop.script.insert(loop.script.rfind("more = "), "zs = write_to_array(X=z1, I=t); ");
  }
  static void Expect(const LoopProgram& loop) {
    ExpectParallelScan(loop, place(), kFloat32);
    if (place().is_host()) ExpectParallelScan(loop, place(), kFloat64);
  }

  // h = p h + q, along one sequence, with the same values in both paths.
  static void ExpectExactly(const std::string& step, const std::vector<double>& pairs,
                            double first) {
    const int64_t rows = std::ssize(pairs) / 2;
    const Batch feeds = {{"x", FromDoubles(pairs, kFloat32, {rows, 2}, LoD::FromLengths({{rows}}))},
                         {"h0", FromDoubles({first}, kFloat32, {1, 1})}};
    const std::string script =
        Rnn("[p q] = split(xt, num=2, axis=1); " + step + "; out = assign(next)");
    ASSERT_EQ(ReportsOn({script, {feeds}, {"y"}}).at(0).path, LoopReport::Path::kParallelScan);
    const auto run = [&](bool optimize) {
      const Model model(Script(script, feeds, kFloat32), {.place = place(), .optimize = optimize});
      return ToDoubles(model.Predict({"y"})(feeds)["y"]);
    };
    EXPECT_THAT(run(true), testing::Pointwise(testing::NanSensitiveDoubleEq(), run(false)));
  }
};
ON_EACH_PLACE(LinearScans);

constexpr std::string_view kSelective = R"(
    delta = softplus(p); column = unsqueeze2(delta, axes=[2])
    size = exp(a); rate = scale(size, scale=-1.0); power = elementwise_mul(column, rate); decay = exp(power)
    b = unsqueeze2(q, axes=[1]); drive = elementwise_mul(column, b)
    kept = elementwise_mul(h, decay); next = elementwise_add(kept, drive)
)";

TEST_P(LinearScans, ASelectiveScanOfAnySize) {
  const std::string step = Format(
      "{} c = unsqueeze2(r, axes=[1]); terms = elementwise_mul(next, c); out = reduce_sum(terms, "
      "dim=[2])",
      kSelective);
  for (const Dims& state : {Dims{40, 16}, {520, 3}, {5, 34}, {128, 5}, {640, 3}, {64, 37}})
    Expect(Loop(step, state, {state[0], state[1], state[1]}));
}

TEST_P(LinearScans, AnOutputMayBeAProductOrAWholeState) {
  Expect(
      Loop(Format("{} c = unsqueeze2(r, axes=[2]); out = matmul(next, c, alpha=0.5)", kSelective),
           {33, 4}, {33, 4, 4}));
  Expect(Loop(Format("{} turned = transpose2(next, axis=[0 2 1]); out = tanh(turned)", kSelective),
              {6, 4}, {6, 4, 1}));
}

TEST_P(LinearScans, LinearAttentionWithSeveralHeads) {
  for (const int64_t width : {34, 128}) {
    Expect(Loop(R"(
      k = reshape2(p, shape=[0 3 5 1]); v = reshape2(q, shape=[0 3 1 -1]); outer = matmul_v2(k, v)
      g = reshape2(r, shape=[0 3 1 1]); open = sigmoid(g); fade = sigmoid(a)
      gate = elementwise_mul(open, fade); kept = elementwise_mul(h, gate); next = sum([kept outer])
      out = matmul_v2(k, next, trans_x=true))",
                {3, 5, width}, {15, 3 * width, 3}));
  }
}

TEST_P(LinearScans, ARotationOfPairs) {
  Expect(Loop(R"(
      [re im] = split(h, num=2, axis=1); c = cos(p); s = sin(p)
      rc = elementwise_mul(re, c); is = elementwise_mul(im, s); real = elementwise_sub(rc, is)
      rs = elementwise_mul(re, s); ic = elementwise_mul(im, c); imaginary = sum([rs ic q])
      both = concat([real imaginary], axis=1); fade = sigmoid(a); next = elementwise_mul(both, fade)
      out = assign(next))",
              {14}, {7, 7, 1}));
}

// A gate that is 0, 1 or in between, each for about a third of the elements.
constexpr std::string_view kHardGate =
    "wide = scale(p, scale=1.5, bias=0.5); gate = clip(wide, min=0.0, max=1.0);";

// It turns re + i im by an angle, and fades it.
constexpr std::string_view kTurn = R"(
    c = cos(angle); s = sin(angle); rc = elementwise_mul(re, c); is = elementwise_mul(im, s)
    rs = elementwise_mul(re, s); ic = elementwise_mul(im, c); u = elementwise_sub(rc, is)
    v = sum([rs ic]); real = elementwise_mul(u, fade); imaginary = elementwise_mul(v, fade)
)";

TEST_P(LinearScans, PairsMayLieOnTheLastAxis) {
  for (const int64_t count : {3, 70}) {
    Expect(Loop(Format(R"({} fade = assign(gate); angle = assign(r); [re im] = unstack(h, axis=2) {}
        both = stack([real imaginary], axis=-1); drive = reshape2(q, shape=[0 {} 2])
        weighted = elementwise_mul(drive, a); next = sum([both weighted]); out = assign(next))",
                       kHardGate, kTurn, count),
                {count, 2}, {count, 2 * count, count}));
  }
}

TEST_P(LinearScans, EachHeadMayHaveTwoHalves) {
  Expect(Loop(Format(R"({} fade = unsqueeze2(gate, axes=[2]); angle = unsqueeze2(r, axes=[1])
      re = slice(h, axes=[2], starts=[0], ends=[5]); im = slice(h, axes=[2], starts=[-5], ends=[10]) {}
      both = concat([real imaginary], axis=2); drive = reshape2(q, shape=[0 34 10])
      next = sum([both drive]); terms = elementwise_mul(next, a); out = reduce_sum(terms, dim=[2]))",
                     kHardGate, kTurn),
              {34, 10}, {34, 340, 5}));
}

// Linear attention, whose matrix `h` has a normalizer `z`.
TEST_P(LinearScans, StatesOfDifferentShapesHaveAScanEach) {
  for (const char* result :
       {R"(read = matmul_v2(k, next, trans_x=true); terms = elementwise_mul(z1, k)
           total = reduce_sum(terms, dim=[1], keep_dim=true); out = elementwise_mul(read, total))",
        "out = elementwise_mul(h, z1)"}) {
    LoopProgram loop = Loop(Format(R"({} fade = unsqueeze2(gate, axes=[2])
        zm = read_from_array(X=zs, I=t); z = shrink_rnn_memory(zm, table, t)
        k = unsqueeze2(q, axes=[2]); v = unsqueeze2(r, axes=[1]); outer = matmul_v2(k, v)
        drive = elementwise_mul(outer, a); kept = elementwise_mul(h, fade); next = sum([kept drive])
        faded = elementwise_mul(z, fade); z1 = sum([faded k]); {})",
                                   kHardGate, result),
                            {6, 40}, {6, 6, 40});
    AddSmallerState(loop);
    Expect(loop);
  }
}

TEST_P(LinearScans, AStateMayBeComputedFromASmallerOne) {
  for (const char* rest : {"next = elementwise_add(kept, z1); out = elementwise_mul(next, z)",
                           "next = elementwise_sub(kept, z); out = reduce_sum(next, dim=[2])"}) {
    LoopProgram loop = Loop(Format(R"({} fade = unsqueeze2(gate, axes=[2])
        zm = read_from_array(X=zs, I=t); z = shrink_rnn_memory(zm, table, t)
        k = unsqueeze2(q, axes=[2]); faded = elementwise_mul(z, fade); z1 = sum([faded k])
        v = unsqueeze2(r, axes=[1]); rate = elementwise_mul(v, a); decay = sigmoid(rate)
        kept = elementwise_mul(h, decay); {})",
                                   kHardGate, rest),
                            {6, 64}, {6, 6, 64});
    AddSmallerState(loop);
    Expect(loop);
  }
}

TEST_P(LinearScans, AMaskedNanStaysOutOfTheGradients) {
  Expect(Loop(R"(
      x2 = elementwise_mul(p, a); root = sqrt(x2); least = sigmoid(r); valid = less_than(least, x2)
      drive = where(root, q, valid); kept = elementwise_mul(h, least); next = sum([kept drive])
      out = assign(next))",
              {128}, {128, 128, 128}));
}

// Powers of two make every operation exact, in whatever order.
TEST_P(LinearScans, ExtremeGatesAndValuesEndAsInTheLoop) {
  const std::string affine = "kept = elementwise_mul(h, p); next = elementwise_add(kept, q)";
  const auto steps = [](const auto& pair_at) {
    std::vector<double> pairs;
    for (int t = 0; t < 700; ++t) std::ranges::copy(pair_at(t), std::back_inserter(pairs));
    return pairs;
  };
  using Pair = std::array<double, 2>;
  ExpectExactly(affine, steps([](int t) {
                  return Pair{t % 97 == 50 ? 0.0 : 1.0, t % 5 * 1.0};
                }),
                3);
  // The product of the gates overflows, while the state stays 0, or stays at its fixed point.
  ExpectExactly(affine, steps([](int t) {
                  return Pair{t < 600 ? 1024.0 : 0.0, t < 600 ? 0.0 : 1.0};
                }),
                0);
  ExpectExactly(affine, steps([](int) { return Pair{2, -1}; }), 1);
  ExpectExactly(affine, steps([](int) { return Pair{1.125, -0.125}; }), 1);
  // An infinity outlives gates whose product underflows, and a gate of 0 turns it into NaN.
  ExpectExactly(affine, steps([](int t) {
                  return Pair{t == 500 ? 0 : 0x1p-20, t == 9 ? HUGE_VAL : 0};
                }),
                0);
  // A gate of 1 in a moving average leaves nothing of the state.
  ExpectExactly("d = elementwise_sub(q, h); e = elementwise_mul(d, p); next = sum([h e])",
                steps([](int t) {
                  return Pair{t == 650 ? 1 : (t < 650 ? 0x1p-40 : 0), 0};
                }),
                0x1p90);
  // A reset by `where` ends a NaN.
  ExpectExactly(
      "reset = less_than(p, q); total = elementwise_add(h, q); next = where(q, total, reset)",
      steps([](int t) {
        return Pair{t == 300 ? 0.0 : 2.0, t == 40 ? NAN : 1};
      }),
      0);
}

TEST_P(LinearScans, ASlowMovingAverageDoesNotDrift) {
  constexpr int kSteps = 20000;
  const LoD lod = LoD::FromLengths({{kSteps}});
  const Batch feeds = {{"x", FromDoubles(std::vector(kSteps, 1000.0), kFloat32, {kSteps, 1}, lod)},
                       {"h0", FromDoubles({1000}, kFloat32, {1, 1})}};
  for (const std::string step :
       {"d = elementwise_sub(xt, h); e = scale(d, scale=1e-6); next = elementwise_add(h, e)",
        "d = elementwise_sub(h, xt); e = scale(d, scale=1e-5); next = elementwise_sub(h, e)",
        "d = elementwise_sub(xt, h); e = scale(d, scale=1e-4); next = sum([e h])"}) {
    const std::string script = Rnn(step + "; out = assign(next)");
    ASSERT_EQ(ReportsOn({script, {feeds}, {"y"}}).at(0).path, LoopReport::Path::kParallelScan);
    const Model model(Script(script, feeds, kFloat32), {.place = place()});
    EXPECT_NEAR(ToDoubles(model.Predict({"y"})(feeds)["y"]).back(), 1000, 0.02) << step;
  }
}

TEST(LinearScansOnCpu, AllocateNothingOnceWarm) {
  const Batch feeds =
      WithReal(kFloat32, {{"x", Noise({200, 128}, 1, {{0, 200}})}, {"h0", Noise({1, 128}, 2)}});
  const std::string script =
      Rnn("g = sigmoid(xt); k = elementwise_mul(h, g); next = sum([k xt]); out = assign(next)");
  const Model model(Script(script, feeds, kFloat32), {.threads = 1});
  ExpectWarmRunAllocatesNothing(model.Differentiate("y", {"x@GRAD"}), feeds);
}

LoopReport ReportOn(std::string_view step) {
  const Batch feeds = {
      {"x", Noise({3, 4}, 1, {{0, 3}})}, {"h0", Noise({1, 4}, 2)}, {"w", Noise({4, 4}, 3)}};
  const std::string script = "param w\n" + Rnn(Format("{}; out = assign(next)", step));
  return ReportsOn({script, {feeds}, {"y"}}).at(0);
}

TEST(OtherSteps, ThatAreNotAffineStayCells) {
  for (const char* step :
       {"s = sum([h xt]); next = tanh(s)", "next = elementwise_mul(h, h)",
        "next = elementwise_div(xt, h)", "next = elementwise_max(h, xt)",
        "c = less_than(h, xt); next = where(h, xt, c)", "p = mul(h, w); next = tanh(p)"}) {
    EXPECT_EQ(ReportOn(step).path, LoopReport::Path::kCell) << step;
    EXPECT_EQ(ReportOn(step).obstacle, "") << step;
  }
}

TEST(OtherSteps, ThatAreAffineAreToldWhyTheyAreNoScan) {
  const LoopReport mean =
      ReportOn("m = reduce_mean(h, dim=[1], keep_dim=true); next = elementwise_add(xt, m)");
  EXPECT_EQ(mean.path, LoopReport::Path::kCell);
  EXPECT_THAT(mean.obstacle, testing::HasSubstr("(reduce_mean): it mixes the elements of a state"));
  EXPECT_THAT(ReportOn("p = mul(h, w); next = sum([p xt])").obstacle,
              testing::HasSubstr("(mul): it mixes the elements of a state"));

  const LoopReport turned = ReportOn(R"(
      square = reshape2(h, shape=[0 2 2]); turned = transpose2(square, axis=[0 2 1])
      flat = reshape2(turned, shape=[0 4]); next = sum([flat xt]))");
  EXPECT_EQ(turned.path, LoopReport::Path::kStepByStep);
  EXPECT_THAT(turned.obstacle, testing::HasSubstr("a cell takes only rows with one axis"));
  EXPECT_THAT(turned.obstacle, testing::HasSubstr("depends on other elements, so the loop is not"));
}

}  // namespace
}  // namespace lodflow::test
