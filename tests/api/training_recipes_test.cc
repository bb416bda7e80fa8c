// The optimizers' settings, gradient accumulation and CrossEntropy, against their formulas.
#include <cmath>

#include "api/losses.h"
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

class TrainingRecipes : public OnEachPlace {
 protected:
  static Model Started(const Builder& b) {
    Model model(b.program(), {.place = place()});
    model.RunStartup(b.startup());
    return model;
  }

  static Model With(const std::string& script, const Batch& feeds, const Batch& parameters) {
    Batch all = parameters;
    all.insert(feeds.begin(), feeds.end());
    std::string declarations;
    for (const auto& [name, value] : parameters) declarations += Format("param {}; ", name);
    Model model(Script(declarations + script, all), {.place = place()});
    model.SetParameters(parameters);
    return model;
  }

  // loss = Σ p², with each parameter at 1.
  Model Squares(const Names& names) {
    Builder b;
    Names terms;
    for (const std::string& name : names)
      terms.push_back(b.Op("square", {{"X", b.Parameter(name, {1}, Constant(1), kFloat64)}}));
    loss_ = b.Op("sum", {{"X", terms}});
    return Started(b);
  }

  static double ValueOf(const Model& model, const std::string& name) {
    return ToDoubles(model.Parameters().at(name))[0];
  }

  static std::vector<LoDTensor> Accumulate(const Function& step,
                                           const std::vector<Batch>& batches) {
    std::vector<LoDTensor> results;
    step.Accumulate(batches, results);
    return results;
  }

  static Batch Rows(std::string_view x) { return {{"x", Column(x)}}; }

  Var loss_;
};
ON_EACH_PLACE(TrainingRecipes);

// Three steps of Adam on p², from 1.
double Adam(double rate, double decay, double beta1, double beta2, double epsilon) {
  double p = 1, m = 0, v = 0;
  for (int t = 1; t <= 3; ++t) {
    const double g = 2 * p;
    m = beta1 * m + (1 - beta1) * g;
    v = beta2 * v + (1 - beta2) * g * g;
    const double unbiased = v / (1 - std::pow(beta2, t));
    p -= rate * (decay * p + m / (1 - std::pow(beta1, t)) / (std::sqrt(unbiased) + epsilon));
  }
  return p;
}

TEST_P(TrainingRecipes, AdamWFollowsItsFormula) {
  const std::vector<std::pair<Optimizer, double>> cases = {
      {{"adamw", 0.1}, Adam(0.1, 0.01, 0.9, 0.999, 1e-8)},
      {{.type = "adamw", .learning_rate = 0.1, .weight_decay = 0.5},
       Adam(0.1, 0.5, 0.9, 0.999, 1e-8)},
      {{.learning_rate = 0.2, .beta1 = 0.5, .beta2 = 0.7}, Adam(0.2, 0, 0.5, 0.7, 1e-8)},
      {{.learning_rate = 0.2, .epsilon = 0.5}, Adam(0.2, 0, 0.9, 0.999, 0.5)}};
  for (const auto& [optimizer, expected] : cases) {
    const Model model = Squares({"p"});
    const Function step = model.Minimize(loss_, optimizer);
    for (int t = 0; t < 3; ++t) step();
    EXPECT_NEAR(ValueOf(model, "p"), expected, 1e-7);
  }
}

TEST_P(TrainingRecipes, EachSettingComesFromTheFirstGroupThatHasIt) {
  const Model model = Squares({"body.weight", "body.bias", "head.weight", "head.bias"});
  model.Minimize(loss_,
                 {.type = "sgd",
                  .learning_rate = 0.1,
                  .weight_decay = 1,
                  .groups = {{.parameters = {"*.bias"}, .weight_decay = 0},
                             {{"body"}, /*learning_rate_factor=*/0.5, /*weight_decay=*/3}}})();
  EXPECT_NEAR(ValueOf(model, "body.weight"), 1 - 0.05 * (2 + 3), 1e-12);
  EXPECT_NEAR(ValueOf(model, "body.bias"), 1 - 0.05 * 2, 1e-12);
  EXPECT_NEAR(ValueOf(model, "head.weight"), 1 - 0.1 * (2 + 1), 1e-12);
  EXPECT_NEAR(ValueOf(model, "head.bias"), 1 - 0.1 * 2, 1e-12);
}

TEST_P(TrainingRecipes, AFrozenPrefixEndsAtADotAndIsNoPartOfTheNorm) {
  const Model model = Squares({"layer.1.weight", "layer.1.bias", "layer.10.weight", "head"});
  const Function step = model.Minimize(loss_, {"sgd", 0.1, 1, {"layer.1"}}, {kGradientNorm});
  EXPECT_NEAR(ToDoubles(step()[kGradientNorm])[0], std::sqrt(8), 1e-12);
  EXPECT_EQ(ValueOf(model, "layer.1.weight"), 1);
  EXPECT_EQ(ValueOf(model, "layer.1.bias"), 1);
  EXPECT_NEAR(ValueOf(model, "layer.10.weight"), 1 - 0.1 * 2 / std::sqrt(8), 1e-9);
  EXPECT_ERROR(model.Minimize(loss_, {.frozen = {"lay"}}), "cannot freeze 'lay'");
}

TEST_P(TrainingRecipes, CrossEntropyLeavesIgnoredLabelsOutOfItsMean) {
  for (const int ignored : {-100, 0}) {
    Builder b;
    const Var scores = b.Input("scores", {-1, 3}, 0, kFloat64);
    const Var labels = b.Input("labels", {-1, 1}, 0, kInt64);
    const Var loss =
        ignored == 0 ? CrossEntropy(b, scores, labels, 0) : CrossEntropy(b, scores, labels);
    const Function run = Started(b).Differentiate(loss, {loss, "scores@GRAD"});
    // The probabilities are (1/4, 1/4, 1/2), and thirds.
    const LoDTensor logits = FromDoubles({0, 0, std::log(2), 5, 1, 2, 7, 7, 7}, kFloat64, {3, 3});
    const auto with = [&](const std::string& classes) {
      return run({{"scores", logits}, {"labels", Column(classes, kInt64)}});
    };
    Batch results = with(Format("[2, {}, 1]", ignored));
    EXPECT_NEAR(ToDoubles(results[loss])[0], (std::log(2) + std::log(3)) / 2, 1e-12);
    EXPECT_TENSOR(
        results["scores@GRAD"],
        FromDoubles({0.125, 0.125, -0.25, 0, 0, 0, 1. / 6, -1. / 3, 1. / 6}, kFloat64, {3, 3}));
    results = with(Format("[{}, {}, {}]", ignored, ignored, ignored));
    EXPECT_EQ(ToDoubles(results[loss])[0], 0);
    EXPECT_EQ(ToDoubles(results["scores@GRAD"]), std::vector<double>(9));
  }
}

TEST_P(TrainingRecipes, AccumulationDividesByTheRowsOfAllBatches) {
  const Model model =
      With("y = elementwise_mul(x, w); loss = mean(y)", Rows("[1]"), {{"w", Dense("[2]")}});
  const auto results =
      Accumulate(model.Minimize("loss", {"sgd", 0.1}, {"loss", kGradientNorm, "y"}),
                 {Rows("[1, 2, 3]"), Rows("[]"), Rows("[10]")});
  EXPECT_TENSOR(results[0], Dense("[8]"));
  EXPECT_TENSOR(results[1], Dense("[4]"));
  EXPECT_TENSOR(results[2], Column("[20]"));
  EXPECT_NEAR(ValueOf(model, "w"), 1.6, 1e-12);
}

// loss = mean(w x) × Σ (v x)² + w² = 4w × 114v² + w²
TEST_P(TrainingRecipes, AccumulationTakesEachCotangentFromTheTotalsOfAll) {
  const Model model = With(
      "a = elementwise_mul(x, w); m = mean(a); b = elementwise_mul(x, v); c = square(b); "
      "s = reduce_sum(c, reduce_all=true); p = elementwise_mul(m, s); q = square(w); loss = sum([p "
      "q])",
      Rows("[1]"), {{"w", Dense("[2]")}, {"v", Dense("[3]")}});
  const auto results = Accumulate(model.Minimize("loss", {"sgd", 1}, {"loss"}),
                                  {Rows("[1, 2]"), Rows("[3]"), Rows("[10]")});
  EXPECT_NEAR(ToDoubles(results[0])[0], 8 * 114 * 9 + 4, 1e-9);
  EXPECT_NEAR(ValueOf(model, "w"), 2 - (4 * 114 * 9 + 4), 1e-9);
  EXPECT_NEAR(ValueOf(model, "v"), 3 - 8 * 114 * 6, 1e-9);
}

TEST_P(TrainingRecipes, AccumulationCountsAPenaltyOnAParameterOfOpenSizeOnce) {
  ProgramDesc program = Script(
      "param w; param v; y = elementwise_mul(x, w); m = mean(y); "
      "q = reduce_sum(v, reduce_all=true); loss = sum([m q])",
      {{"x", Column("[1]")}, {"w", Dense("[2]")}, {"v", Dense("[3, 4]")}});
  program.blocks[0].FindVar("v")->dims = {kUnknown};
  Model model(program, {.place = place()});
  model.SetParameters({{"w", Dense("[2]")}, {"v", Dense("[3, 4]")}});
  const auto results = Accumulate(model.Minimize("loss", {"sgd", 1}, {"loss"}),
                                  {Rows("[1, 2]"), Rows("[3]"), Rows("[10]")});
  EXPECT_TENSOR(results[0], Dense("[15]"));
  EXPECT_TENSOR(model.Parameters()["v"], Dense("[2, 3]"));
}

// Whatever is dropped, loss = k w², and so its gradient is 2 loss / w.
TEST_P(TrainingRecipes, BothPassesOfAccumulationDropTheSameRows) {
  const auto batch = [](int seed) { return Batch{{"x", Noise({20, 1}, seed)}}; };
  const Model model = With(
      "other = dropout(x, dropout_prob=0.5); y = elementwise_mul(x, w); "
      "a = dropout(y, dropout_prob=0.5); b = dropout(y, dropout_prob=0.5); "
      "m = mean(a); n = mean(b); loss = elementwise_mul(m, n)",
      batch(0), {{"w", Dense("[2]")}});
  const auto results = Accumulate(model.Minimize("loss", {"sgd"}, {"loss", "w@GRAD", "other"}),
                                  {batch(1), batch(2), batch(3)});
  EXPECT_NEAR(ToDoubles(results[1])[0] / ToDoubles(results[0])[0], 1, 1e-9);
}

TEST_P(TrainingRecipes, EachBatchOfAStepDrawsItsOwnNumbers) {
  const Batch ones = {{"x", FromDoubles(std::vector<double>(64, 1), kFloat64, {1, 64})}};
  const Model model = With("y = elementwise_mul(x, w); loss = dropout(y, dropout_prob=0.5)", ones,
                           {{"w", Noise({64}, 0)}});
  const auto results = Accumulate(model.Minimize("loss", {"sgd"}, {"w@GRAD"}), {ones, ones, ones});
  const std::vector<double> kept = ToDoubles(results[0]);
  EXPECT_EQ(std::set(kept.begin(), kept.end()), (std::set<double>{0, 1, 2, 3}));
}

TEST_P(TrainingRecipes, AStepWhoseLaterBatchFailsChangesNothing) {
  for (const std::string loss : {"mean(y)", "sum([m n])"}) {
    const Model model = With(
        "h, mean, variance = batch_norm(x, gain, bias, mean, variance, momentum=0.5); "
        "y = dropout(h, dropout_prob=0.5); m = mean(y); n = mean(h); loss = " +
            loss,
        Rows("[1]"),
        {{"gain", Dense("[1]")},
         {"bias", Dense("[0]")},
         {"mean", Dense("[0]")},
         {"variance", Dense("[1]")}});
    EXPECT_ERROR(Accumulate(model.Minimize("loss", {"sgd"}), {Rows("[1, 3]"), Rows("[6, 10]")}),
                 "(batch_norm), an example's loss may depend on the other examples");
    const Function step = model.Minimize("loss", {.type = "sgd", .assume_separable = true});
    const Batch before = model.Parameters(), wide = {{"x", Dense("[[1, 2]]")}};
    EXPECT_ERROR(Accumulate(step, {Rows("[1, 3]"), wide, Rows("[1, 3]")}), "feed 'x'");
    EXPECT_ERROR(Accumulate(step, {Rows("[1, 3]"), Rows("[1e308, -1e308]")}), "not finite");
    for (const auto& [name, value] : model.Parameters()) EXPECT_TENSOR(value, before.at(name), 0);
    EXPECT_EQ(model.State().random_runs, 0);

    Accumulate(step, {Rows("[1, 3]"), Rows("[6, 10]"), Rows("[0, 1]")});
    EXPECT_NEAR(ValueOf(model, "mean"), ((2. / 2 + 8) / 2 + 0.5) / 2, 1e-12);
  }
}

TEST_P(TrainingRecipes, AccumulatedLazyAdamMovesOnlyTheRowsOfItsBatches) {
  const auto ids = [](std::string_view lists) { return Batch{{"ids", Seqs(lists, kInt64)}}; };
  const Model model =
      With("loss = lookup_table(w, ids)", ids("[[0]]"), {{"w", Column("[0, 0, 0, 0]")}});
  const Function step = model.Minimize("loss", {"lazy_adam", 0.1}, {"w@GRAD"});
  EXPECT_TENSOR(Accumulate(step, {ids("[[0, 2, 0]]"), ids("[[]]"), ids("[[2]]"), ids("[[0]]")})[0],
                Column("[3, 0, 2, 0]"));
  Accumulate(step, {ids("[[2]]"), ids("[[2]]")});
  EXPECT_TENSOR(model.Parameters()["w"], Column("[-0.1, 0, -0.2, 0]"));
}

}  // namespace
}  // namespace lodflow::test
