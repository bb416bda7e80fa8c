// Misaligned sequences, values that are not finite, bad labels and very long sums, where
// operator_questions_test.cc cannot ask: in whole programs, on both paths, and at greater lengths.
#include <cmath>

#include "api/model.h"
#include "framework/alignment.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/relative_error.h"
#include "tests/support/sanitizers.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

class Numerics : public OnEachPlace {
 protected:
  // With a gradient among the fetches, `y` is differentiated.
  static Batch Run(const ProgramDesc& program, const Batch& feeds, const Names& fetches,
                   bool optimize = true) {
    const Model model(program, {.place = place(), .optimize = optimize});
    const bool backward = std::ranges::any_of(
        fetches, [](const auto& name) { return ForwardName(name).has_value(); });
    return (backward ? model.Differentiate("y", fetches) : model.Run(fetches))(feeds);
  }

  static void Expect(const std::string& script, const Batch& given, const Batch& expected) {
    for (const DataType real : {kFloat32, kFloat64}) {
      for (const bool optimize : {true, false}) {
        SCOPED_TRACE(Format("{}, in {}, optimize={}", script, real, optimize));
        const Batch feeds = WithReal(real, given);
        Batch results = Run(Script(script, feeds, real), feeds, NamesOf(expected), optimize);
        for (const auto& [name, value] : WithReal(real, expected)) {
          EXPECT_TENSOR(results[name], value) << name;
        }
      }
    }
  }

  // Refused on both paths, unless Fluid wrote the program.
  static void ExpectRefused(const std::string& script, const Batch& feeds,
                            std::initializer_list<std::string_view> parts) {
    ProgramDesc program = Script(script, feeds);
    ProgramDesc fluids = program;
    fluids.blocks[0].ops[0].SetAttr("op_role", 0);
    for (const bool optimize : {true, false}) {
      SCOPED_TRACE(Format("{}, optimize={}", script, optimize));
      ExpectMentions(ErrorOf([&] { Run(program, feeds, {"y"}, optimize); }), parts);
      EXPECT_NO_THROW(Run(fluids, feeds, {"y"}, optimize));
    }
  }

  static void ExpectAccurate(const std::string& script, const Batch& given, const Names& fetches) {
    const Batch rounded = WithReal(kFloat32, given);
    Batch exact = rounded;
    for (const std::string& name : RealFeeds(given)) exact[name] = As(kFloat64, rounded.at(name));
    const Batch expected = Run(Script(script, exact), exact, fetches);
    for (const auto& [name, result] : Run(Script(script, rounded, kFloat32), rounded, fetches)) {
      EXPECT_LE(RelativeError(result, expected.at(name)), 5e-6) << name << " of " << script;
    }
  }
};
ON_EACH_PLACE(Numerics);

LoDTensor Constant(double value, const Dims& dims, const LoD& lod = {}, DataType dtype = kFloat64) {
  return FromDoubles(std::vector(dims.Product(), value), dtype, dims, lod);
}

TEST(Alignment, AShallowerLoDNeedsOnlySomeLevelsOfTheOther) {
  const LoD nested = {{0, 2, 3}, {0, 1, 3, 4}};
  EXPECT_EQ(Misalignment(nested, {}), std::nullopt);
  EXPECT_EQ(Misalignment(nested, {{0, 1, 3, 4}}), std::nullopt);
  EXPECT_EQ(Misalignment({{0, 3, 4}}, nested), std::nullopt);
  EXPECT_EQ(Misalignment({{0, 2, 4}}, nested),
            "the first has the LoD [[0, 2, 4]] and the second has [[0, 2, 3], [0, 1, 3, 4]]");
  EXPECT_EQ(Misalignment(nested, {{0, 1, 3}, {0, 1, 3, 4}}),
            "at level 0, sequence 0 has the length 2 in the first and 1 in the second");
  EXPECT_EQ(Misalignment({{0, 4}}, {{0, 4, 4}}), "the first has 1 sequences and the second has 2");
}

TEST_P(Numerics, MisalignedSequencesAreRefusedExceptInFluidsPrograms) {
  const Batch feeds = {{"a", Seqs("[[1], [2, 3], [4]]")}, {"b", Seqs("[[1], [2], [3, 4]]")}};
  for (const char* script : {"y = elementwise_add(a, b)", "p = elementwise_mul(a, b); y = tanh(p)",
                             "y = less_than(a, b)", "y = sum([a b])", "y = concat([a b], axis=1)",
                             "y = stack([a b], axis=1)", "y = matmul_v2(a, b, trans_x=true)"}) {
    ExpectRefused(script, feeds,
                  {"'a'", "'b'", "sequence 1 has the length 2 in the first and 1 in the second"});
  }
  ExpectRefused("y = elementwise_sub(a, b)", {{"a", Seqs("[[1, 2, 3]]")}, {"b", Seqs("[[1]]")}},
                {"do not line up"});
  ExpectRefused(
      "Loss=y = softmax_with_cross_entropy(x, tags)",
      {{"x", Seqs("[[[0, 1], [1, 0]], [[0, 0]]]")}, {"tags", Seqs("[[0], [1, 0]]", kInt64)}},
      {"'x'", "'tags'", "do not line up"});
}

TEST_P(Numerics, LabelsOutOfRangeAreRefusedExceptInFluidsPrograms) {
  for (const char* labels : {"[0, -100, 3]", "[1, 0.5, -1]"}) {
    ExpectRefused("y = sigmoid_cross_entropy_with_logits(x, label)",
                  {{"x", Dense("[0, 0, 0]")}, {"label", Dense(labels)}},
                  {"element 2", "from 0 to 1"});
  }
  ExpectRefused("y = log_loss(p, label, epsilon=0.0001)",
                {{"p", Dense("[0.5]")}, {"label", Dense("[2]")}}, {"from 0 to 1"});
  ExpectRefused("y = auc(p, label, yes, no, num_thresholds=1, slide_steps=0)",
                {{"p", Column("[0.5]")},
                 {"label", Column("[3]", kInt64)},
                 {"yes", Dense("[0, 0]", kInt64)},
                 {"no", Dense("[0, 0]", kInt64)}},
                {"the label 3"});
}

TEST_P(Numerics, OnlyFluidsProgramsTakeCloseFloatsAsEqual) {
  const Batch feeds = {{"a", Dense("[0, 1e-9]")}, {"b", Dense("[0]")}};
  EXPECT_TENSOR(Run(Script("y = equal(a, b)", feeds), feeds, {"y"})["y"], Dense("[1, 0]", kBool));
  EXPECT_TENSOR(Run(Script("y = equal(a, b, op_role=0)", feeds), feeds, {"y"})["y"],
                Dense("[1, 1]", kBool));
}

TEST_P(Numerics, FusedOperatorsAndCellsKeepANan) {
  const LoDTensor nans = Dense("[NaN, NaN]");
  Expect("m = elementwise_max(a, b); y = relu(m); n = elementwise_min(a, b); z = relu6(n)",
         {{"a", Dense("[1, NaN]")}, {"b", Dense("[NaN, 1]")}}, {{"y", nans}, {"z", nans}});
  Expect(Rnn("p = mul(h, w); next = elementwise_max(p, xt); out = assign(next)") + "param w",
         {{"x", Seqs("[[1, NaN, 1], [2, 3]]")}, {"h0", Column("[0, 0]")}, {"w", Dense("[[1]]")}},
         {{"y", Seqs("[[1, NaN, NaN], [2, 3]]")}});
}

TEST_P(Numerics, AnUnselectedValueHasNoGradient) {
  Expect(R"(zero = fill_any_like(p, value=0); positive = greater_than(p, zero)
            l = log(p); r = sqrt(p); s = elementwise_add(l, r); e = elementwise_mul(p, s)
            y = where(X=e, Y=zero, Condition=positive))",
         {{"p", Dense("[1, 0, -1, NaN]")}},
         {{"y", Dense("[1, 0, 0, 0]")}, {"p@GRAD", Dense("[2.5, 0, 0, 0]")}});
}

TEST_P(Numerics, WhatALossIgnoresHasNoEffect) {
  Expect("Loss=y = softmax_with_cross_entropy(x, label)",
         {{"x", Dense("[[0, 0], [-Infinity, -Infinity], [NaN, 0], [0, -Infinity]]")},
          {"label", Column("[0, -100, -100, 0]", kInt64)}},
         {{"y", Column("[0.693147, 0, 0, 0]")},
          {"x@GRAD", Dense("[[-0.5, 0.5], [0, 0], [0, 0], [0, 0]]")}});
  Expect("y = sigmoid_cross_entropy_with_logits(x, label)",
         {{"x", Dense("[NaN, -Infinity, Infinity]")}, {"label", Dense("[-100, 0, 1]")}},
         {{"y", Dense("[0, 0, 0]")}, {"x@GRAD", Dense("[0, 0, 0]")}});
}

TEST_P(Numerics, AMaskedScoreGetsNoGradient) {
  Expect("p = softmax(x); y = sqrt(p)", {{"x", Dense("[[0, 0, -Infinity]]")}},
         {{"x@GRAD", Dense("[[0, 0, 0]]")}});
}

TEST_P(Numerics, WhatDropoutDropsHasNoEffect) {
  Expect("d = dropout(x, dropout_prob=1); y = sqrt(d)", {{"x", Dense("[NaN, Infinity]")}},
         {{"y", Dense("[0, 0]")}, {"x@GRAD", Dense("[0, 0]")}});
}

TEST_P(Numerics, CausalAttentionHidesLaterValues) {
  const std::string script = "y = sequence_attention(q, k, v, causal=true)";
  Expect(
      script,
      {{"q", Seqs("[[0, 0, 0]]")}, {"k", Seqs("[[1, 1, NaN]]")}, {"v", Seqs("[[2, 4, Infinity]]")}},
      {{"y", Seqs("[[2, 3, NaN]]")}, {"q@GRAD", Seqs("[[0, 0, NaN]]")}});
  Expect(script, {{"q", Seqs("[[NaN, 0]]")}, {"k", Seqs("[[1, 1]]")}, {"v", Seqs("[[2, 4]]")}},
         {{"k@GRAD", Seqs("[[NaN, 0]]")}, {"v@GRAD", Seqs("[[NaN, 0.5]]")}});
}

TEST_P(Numerics, CtcIsNeverNegative) {
  const Batch feeds = {{"label", Seqs("[[1]]", kInt32)},
                       {"x", Constant(0, {6, 3}, {{0, 6}}, kFloat32)}};
  const Function loss =
      Model(Script("y = warpctc(x, label)", feeds), {.place = place()}).Predict({"y"});
  for (int seed = 0; seed < 100; ++seed) {
    std::vector<double> scores = ToDoubles(Noise({6, 3}, seed));
    for (int64_t t = 0; t < 6; ++t) {
      scores[3 * t] = 5 * scores[3 * t] - (t == 0 || t == 5 ? 0 : 25);
      scores[3 * t + 2] = -40;
    }
    const LoDTensor x = FromDoubles(scores, kFloat32, {6, 3}, {{0, 6}});
    ASSERT_GE(ToDoubles(loss({{"label", feeds.at("label")}, {"x", x}})["y"])[0], 0) << seed;
  }
}

TEST_P(Numerics, CtcOfABannedLabelIsInfinite) {
  Expect("y = warpctc(x, label)",
         {{"x", Seqs("[[[0, -Infinity]], [[0, 0], [0, 0]]]")},
          {"label", Seqs("[[1], [1, 1]]", kInt32)}},
         {{"y", Column("[Infinity, 0]")}});
}

TEST_P(Numerics, CrfDecodingRefusesANan) {
  const Batch good = {{"x", Seqs("[[[0, 1]], [[1, -Infinity]]]")}, {"w", Constant(0, {4, 2})}};
  const ProgramDesc program = Script("y = crf_decoding(x, w)", good);
  EXPECT_TENSOR(Run(program, good, {"y"})["y"], Seqs("[[1], [0]]", kInt64));
  EXPECT_ERROR(Run(program, {{"x", Seqs("[[[0, 1]], [[1, NaN]]]")}, {"w", good.at("w")}}, {"y"}),
               "sequence 1", "NaN");
  EXPECT_ERROR(
      Run(program, {{"x", good.at("x")}, {"w", Dense("[[0, 0], [0, 0], [0, NaN], [0, 0]]")}},
          {"y"}),
      "NaN");
}

// The second source has no continuation in its second step.
TEST_P(Numerics, BeamSearchReturnsNothingBanned) {
  Expect(R"(i = fill_constant(shape=[1], dtype=3, force_cpu=true)
            a, s = beam_search(start, zeros, _, first, level=0, beam_size=2, end_id=1)
            ids = write_to_array(X=a, I=i); totals = write_to_array(X=s, I=i); i = increment(i)
            b, t = beam_search(a, s, _, second, level=0, beam_size=2, end_id=1)
            ids = write_to_array(X=b, I=i); totals = write_to_array(X=t, I=i)
            found, scores = beam_search_decode(ids, totals, beam_size=2, end_id=1))",
         {{"start", Seqs("[[0], [0]]", kInt64)},
          {"zeros", Seqs("[[0], [0]]")},
          {"first", Seqs("[[[-Infinity, -Infinity, -1]], [[-Infinity, -Infinity, -1]]]")},
          {"second", Seqs("[[[-Infinity, -2, -Infinity]], [[-Infinity, -Infinity, -Infinity]]]")}},
         {{"found", FromDoubles({2, 1}, kInt64, {2}, {{0, 1, 1}, {0, 2}})}});
}

TEST_P(Numerics, NormalizingAConstantGivesZeros) {
  Expect("y = layer_norm(x)", {{"x", Constant(4321.1, {1, 768})}}, {{"y", Constant(0, {1, 768})}});
  Expect("y = batch_norm(X=x, Scale=one, Bias=zero, Mean=zero, Variance=one)",
         {{"x", Constant(4321.1, {768, 1})}, {"one", Dense("[1]")}, {"zero", Dense("[0]")}},
         {{"y", Constant(0, {768, 1})}});
  Expect(
      Rnn("p = mul(h, w); s = elementwise_add(p, xt); next = layer_norm(s); out = assign(next)") +
          "param w",
      {{"x", Constant(4321.1, {1, 100}, {{0, 1}})},
       {"h0", Constant(0, {1, 100})},
       {"w", Constant(0, {100, 100})}},
      {{"y", Constant(0, {1, 100}, {{0, 1}})}});
}

TEST_P(Numerics, NormsDoNotOverflowIfTheResultFits) {
  const LoDTensor unit = Dense("[[0.6, -0.8]]");
  Expect(
      "a = clip_by_norm(x, max_norm=1); b = norm(x, axis=1); c = cos_sim(x, x); d = layer_norm(x)",
      {{"x", Dense("[[3e30, -4e30]]")}},
      {{"a", unit}, {"b", unit}, {"c", Dense("[[1]]")}, {"d", Dense("[[1, -1]]")}});
  Expect("b = norm(x, axis=1, epsilon=0); c = cos_sim(x, x)", {{"x", Dense("[[3e-30, -4e-30]]")}},
         {{"b", unit}, {"c", Dense("[[1]]")}});
  Expect("a = clip_by_norm(x, max_norm=100)", {{"x", Constant(3e38, {10000})}},
         {{"a", Constant(1, {10000})}});
}

// At these lengths, even the sums of blocks are many.
TEST_P(Numerics, VeryLongSumsKeepTheirAccuracy) {
  constexpr int64_t kRows = 1 << 20;
  const LoDTensor x = Constant(0.1, {kRows, 1}, {{0, kRows}});
  ExpectAccurate(
      "y = sequence_pool(x, pooltype=AVERAGE); c = cumsum(x, axis=0); s = sequence_softmax(x)",
      {{"x", x}}, {"y", "c", "s"});
  ExpectAccurate("e = lookup_table(w, ids); y = square(e)",
                 {{"w", Dense("[[0.1]]")}, {"ids", Constant(0, {kRows, 1}, {}, kInt64)}},
                 {"w@GRAD"});
  const LoDTensor one = Seqs("[[0.7]]");
  ExpectAccurate("y = sequence_attention(q, k, v)", {{"q", one}, {"k", x}, {"v", x}},
                 {"y", "v@GRAD"});
  ExpectAccurate("a = sequence_attention(q, k, v); y = square(a)",
                 {{"q", x}, {"k", one}, {"v", one}}, {"v@GRAD"});
  ExpectAccurate("p = mul(x, w); y = square(p)", {{"x", x}, {"w", Dense("[[0.7]]")}}, {"w@GRAD"});
}

// The first loop becomes a cell, and the second runs step by step.
TEST_P(Numerics, TheGradientOfAParameterKeepsItsAccuracyOverALongLoop) {
  const int64_t steps = 20'000 / TrialStride();
  const Batch feeds = {
      {"x", Constant(0.1, {steps, 1}, {{0, steps}})}, {"h0", Column("[0]")}, {"w", Dense("[0.5]")}};
  for (const char* last : {"assign(s)", "cumsum(s, axis=1)"}) {
    const std::string step =
        "p = elementwise_mul(h, w); s = sum([p xt]); next = {}; out = assign(next)";
    ExpectAccurate(Rnn(Format(step, last)) + "param w", feeds, {"w@GRAD"});
  }
}

TEST_P(Numerics, AProductOfMaskedValuesHasNoGradient) {
  Expect("p = reduce_prod(x, dim=[1]); y = slice(p, axes=[0], starts=[0], ends=[1])",
         {{"x", Dense("[[1, 2], [NaN, 3]]")}}, {{"x@GRAD", Dense("[[2, 1], [0, 0]]")}});
  Expect("s = squared_l2_norm(x); y = scale(s, scale=0)", {{"x", Dense("[1, NaN]")}},
         {{"x@GRAD", Dense("[0, 0]")}});
}

TEST_P(Numerics, ADeepProductEndsWithItsBiasAndActivation) {
  constexpr int64_t kDepth = 20000;
  const Batch feeds = {{"x", Constant(0.01, {2, kDepth})},
                       {"w", Constant(0.01, {kDepth, 3})},
                       {"b", Dense("[0, 1, -3]")}};
  Expect("y = fc(x, w, b, activation_type=relu)", feeds, {{"y", Dense("[[2, 3, 0], [2, 3, 0]]")}});
}

// The result is the mean of the keys under the query's weights, and its gradient their variance.
TEST_P(Numerics, LongAttentionFollowsARisingMaximum) {
  constexpr int64_t kKeys = 9000;
  std::vector<double> rising(kKeys);
  double weights = 0;
  double mean = 0;
  double squares = 0;
  for (int64_t i = 0; i < kKeys; ++i) {
    const double key = rising[i] = static_cast<double>(i) / 4096;
    weights += std::exp(key);
    mean += std::exp(key) * key;
    squares += std::exp(key) * key * key;
  }
  mean /= weights;
  const auto one = [](double value) { return Constant(value, {1, 1}, {{0, 1}}); };
  Expect("y = sequence_attention(q, k, k)",
         {{"q", one(1)}, {"k", FromDoubles(rising, kFloat64, {kKeys, 1}, {{0, kKeys}})}},
         {{"y", one(mean)}, {"q@GRAD", one(squares / weights - mean * mean)}});
}

TEST_P(Numerics, PrintWritesToStandardError) {
  const Batch feeds = {{"x", Seqs("[[1], [2, 3]]")}};
  const ProgramDesc program =
      Script("y = print(x, message=seen, summarize=2, print_phase=BOTH)", feeds);
  for (const bool optimize : {true, false}) {
    testing::internal::CaptureStderr();
    EXPECT_TENSOR(Run(program, feeds, {"y", "x@GRAD"}, optimize)["y"], feeds.at("x"));
    ExpectMentions(testing::internal::GetCapturedStderr(),
                   {"seen 'x': float64 [3, 1], LoD [[0, 1, 3]]: [1, 2, ...]\n", "seen 'y@GRAD'"});
  }
}

}  // namespace
}  // namespace lodflow::test
