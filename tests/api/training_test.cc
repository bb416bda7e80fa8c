// The options of training, eval mode, checkpoints and export.
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

class Training : public OnEachPlace {
 protected:
  static Model With(const std::string& script, const Batch& feeds, const Batch& parameters,
                    uint64_t seed = 0) {
    Batch all = parameters;
    all.insert(feeds.begin(), feeds.end());
    std::string declarations;
    for (const auto& [name, value] : parameters) declarations += Format("param {}; ", name);
    Model model(Script(declarations + script, all), {.place = place(), .seed = seed});
    model.SetParameters(parameters);
    return model;
  }

  // The gradients of a and b are 3 and 4.
  static Model Linear(DataType type_of_a = kFloat64) {
    return With(
        "p = scale(a, scale=3); q = scale(b, scale=4); r = cast(p, out_dtype=6); "
        "loss = sum([r q])",
        {}, {{"a", Dense("[0]", type_of_a)}, {"b", Dense("[0]")}});
  }

  static Batch BatchNumber(int step) {
    return {{"x", Noise({4, 2}, step)}, {"target", Noise({4, 2}, 100 + step)}};
  }
  // It has running statistics, and draws random numbers.
  static Model Noisy(uint64_t seed = 1) {
    return With(
        "h = mul(x, w); "
        "n, mean, variance = batch_norm(h, gain, bias, mean, variance); "
        "y = dropout(n, dropout_prob=0.5); e = elementwise_sub(y, target); s = square(e); "
        "loss = elementwise_mul(s, weight)",
        BatchNumber(0),
        {{"w", Dense("[[1, 0], [0, 2]]")},
         {"gain", Dense("[1, 1]")},
         {"bias", Dense("[0, 0]")},
         {"mean", Dense("[1, 2]")},
         {"variance", Dense("[0.99999, 3.99999]")},
         {"weight", Dense("[1, 2]")}},
        seed);
  }

  static void ExpectSameBits(const Model& a, const Model& b) {
    const Batch expected = b.Parameters();
    for (const auto& [name, value] : a.Parameters()) {
      EXPECT_TENSOR(value, expected.at(name), 0) << name;
    }
  }

  Scratch scratch_;
};
ON_EACH_PLACE(Training);

TEST_P(Training, ClipsByTheNormOfAllGradients) {
  for (const DataType dtype : {kFloat64, kFloat32}) {
    const Model model = Linear(dtype);
    EXPECT_TENSOR(model.Minimize("loss", {"sgd", 1, 0.5}, {"b@GRAD"})()["b@GRAD"], Dense("[4]"));
    EXPECT_TENSOR(model.Parameters()["a"], Dense("[-0.3]", dtype));
    EXPECT_TENSOR(model.Parameters()["b"], Dense("[-0.4]"));
  }
  const Model model = Linear();
  model.Minimize("loss", {"sgd", 1, 5.1})();
  EXPECT_TENSOR(model.Parameters()["b"], Dense("[-4]"), 0);
  EXPECT_ERROR(model.Minimize("loss", {.clip_norm = -1}), "clip_norm is -1");
}

TEST_P(Training, AClippedGradientStaysSparse) {
  const Batch feeds = {{"ids", Seqs("[[2, 0, 2, 2, 2, 0, 0]]", kInt64)}};
  const Model model =
      With("loss = lookup_table(w, ids)", feeds, {{"w", Column("[1, 2, 3]", kFloat32)}});
  model.Minimize("loss", {"sgd", 1, 1})(feeds);
  EXPECT_TENSOR(model.Parameters()["w"], Column("[0.4, 2, 2.2]", kFloat32));
  // With a dense gradient, the moments of the first step would move row 0 again.
  const Function step = model.Minimize("loss", {"lazy_adam", 0.1, 1});
  step(feeds);
  step({{"ids", Seqs("[[1]]", kInt64)}});
  EXPECT_NEAR(ToDoubles(model.Parameters()["w"])[0], 0.3, 1e-5);
}

TEST_P(Training, ClipsAGradientWhoseSquareOverflows) {
  const Batch feeds = {{"x", Dense("[3e30, 4e30]", kFloat32)}};
  const Model model =
      With("loss = elementwise_mul(w, x)", feeds, {{"w", Dense("[0, 0]", kFloat32)}});
  model.Minimize("loss", {"sgd", 1, 1})(feeds);
  EXPECT_TENSOR(model.Parameters()["w"], Dense("[-0.6, -0.8]", kFloat32));
}

TEST_P(Training, AStepThatIsNotFiniteChangesNothing) {
  const auto batch = [](const std::string& x) {
    return Batch{{"ids", Seqs("[[0, 2]]", kInt64)}, {"x", Column(x, kFloat32)}};
  };
  const auto fresh = [&] {
    return With(
        "r = lookup_table(table, ids, is_sparse=true); s = elementwise_add(r, b); "
        "loss = elementwise_mul(s, x)",
        batch("[1, 2]"), {{"table", Column("[1, 2, 3]", kFloat32)}, {"b", Dense("[1]", kFloat32)}});
  };
  for (const std::string type : {"adam", "lazy_adam", "momentum", "adagrad", "sgd"}) {
    for (const double clip_norm : {0.0, 1.0}) {
      SCOPED_TRACE(Format("{}, clip_norm {}", type, clip_norm));
      const Model disturbed = fresh();
      const Function step = disturbed.Minimize("loss", {type, 0.1, clip_norm});
      step(batch("[1, 2]"));
      for (const char* x : {"[1, NaN]", "[Infinity, 1]", "[3e38, 3e38]"}) {
        EXPECT_ERROR(step(batch(x)), "not finite, so this step has changed nothing");
      }
      step(batch("[2, 1]"));
      const Model calm = fresh();
      const Function calm_step = calm.Minimize("loss", {type, 0.1, clip_norm});
      for (const char* x : {"[1, 2]", "[2, 1]"}) calm_step(batch(x));
      ExpectSameBits(disturbed, calm);
    }
  }
  EXPECT_ERROR(fresh().Minimize("loss", {"sgd", 1e30})(batch("[1e10, 1]")), "not finite");
}

TEST_P(Training, RunningStatisticsStayFinite) {
  const Model model = Noisy();
  Batch feeds = BatchNumber(0);
  feeds["x"] = Dense("[[1, 2], [3, NaN], [5, 6], [7, 8]]");
  EXPECT_ERROR(model.Run({"y"})(feeds), "batch_norm", "not finite");
  ExpectSameBits(model, Noisy());
}

TEST_P(Training, AFrozenParameterStaysAndIsNoPartOfTheNorm) {
  const Model model = Linear();
  model.Minimize("loss", {"sgd", 1, 2, {"a"}})();
  EXPECT_TENSOR(model.Parameters()["a"], Dense("[0]"), 0);
  EXPECT_TENSOR(model.Parameters()["b"], Dense("[-2]"));
  EXPECT_ERROR(model.Minimize("loss", {.frozen = {"A"}}), "cannot freeze 'A'", "did you mean 'a'");
  EXPECT_ERROR(model.Minimize("loss", {.frozen = {"a", "b"}})(), "nothing to train");
}

TEST_P(Training, FrozenRunningStatisticsStay) {
  const Model model = Noisy();
  model.Minimize("loss", {.frozen = {"mean"}})(BatchNumber(0));
  EXPECT_TENSOR(model.Parameter("mean"), Noisy().Parameter("mean"), 0);
  EXPECT_NE(Difference(model.Parameter("variance"), Noisy().Parameter("variance")), "");
}

TEST_P(Training, EachFunctionHasItsOwnLearningRate) {
  const Model model = Linear();
  Function step = model.Minimize("loss", {"sgd", 1}, {"a"});
  const Function other = model.Minimize("loss", {"sgd", 1}, {"a"});
  EXPECT_TENSOR(step()["a"], Dense("[-3]"));
  step.SetLearningRate(0.5);
  EXPECT_TENSOR(step()["a"], Dense("[-4.5]"));
  EXPECT_TENSOR(other()["a"], Dense("[-7.5]"));
  EXPECT_ERROR(step.SetLearningRate(-1), "the learning rate is -1");
  EXPECT_EQ(step.learning_rate(), 0.5);
  EXPECT_ERROR(model.Predict({"a"}).SetLearningRate(1), "only a function that trains");
}

TEST_P(Training, EvalModeDropsNothingAndChangesNothing) {
  const Model model = Noisy();
  for (const Function& infer : {model.Evaluate({"y"}), model.Predict({"y"})}) {
    EXPECT_TENSOR(infer({{"x", Dense("[[3, 5]]")}})["y"], Dense("[[1, 2]]"));
  }
  ExpectSameBits(model, Noisy());
  EXPECT_TENSOR(model.Run({"y"})(BatchNumber(1))["y"], Noisy().Run({"y"})(BatchNumber(1))["y"], 0);
  EXPECT_NE(Difference(model.Parameter("mean"), Dense("[1, 2]")), "");
}

TEST_P(Training, WhatAnEvalCallWritesOrIsFedEndsWithIt) {
  const Model model = With("w = scale(w, scale=2); y = scale(w)", {}, {{"w", Dense("[1]")}});
  const Function evaluate = model.Evaluate({"y"});
  EXPECT_TENSOR(evaluate({{"w", Dense("[5]")}})["y"], Dense("[10]"));
  EXPECT_TENSOR(evaluate()["y"], Dense("[2]"));
  EXPECT_TENSOR(model.Parameter("w"), Dense("[1]"));
}

TEST_P(Training, ResumedTrainingEqualsUnbrokenTrainingBitForBit) {
  for (const std::string type : {"adam", "lazy_adam", "momentum", "adagrad", "sgd"}) {
    const auto train = [&](const Model& model, int from, int to) {
      Function step = model.Minimize("loss", {.type = type, .clip_norm = 1});
      for (int i = from; i < to; ++i) {
        step.SetLearningRate(0.1 / (1 + i));
        step(BatchNumber(i));
      }
    };
    const Model unbroken = Noisy();
    train(unbroken, 0, 6);
    const Model stopped = Noisy();
    train(stopped, 0, 3);
    stopped.SaveCheckpoint(scratch_ / "run/state", "3");
    Model resumed = Noisy(/*seed=*/2);
    train(resumed, std::stoi(resumed.LoadCheckpoint(scratch_ / "run/state")), 6);
    ExpectSameBits(resumed, unbroken);
  }
}

TEST_P(Training, ACheckpointAlsoGoesBackToBeforeTheFirstStep) {
  Model model = Noisy();
  model.SaveCheckpoint(scratch_ / "start");
  const Function step = model.Minimize("loss");
  step(BatchNumber(1));
  model.LoadCheckpoint(scratch_ / "start");
  step(BatchNumber(2));
  const Model fresh = Noisy();
  fresh.Minimize("loss")(BatchNumber(2));
  ExpectSameBits(model, fresh);
}

TEST_P(Training, ABadCheckpointIsRefusedAndChangesNothing) {
  const Model trained = Linear();
  trained.Minimize("loss")();
  trained.SaveCheckpoint(scratch_ / "good");
  std::string bytes = ReadFile(scratch_ / "good");
  Model model = Linear();
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_ERROR(model.LoadCheckpoint(scratch_.Write("cut", bytes.substr(0, size))), "cut: ");
  }
  bytes[bytes.find('\n') + 1] = 2;
  EXPECT_ERROR(model.LoadCheckpoint(scratch_.Write("newer", bytes)), "version 2");
  ExpectSameBits(model, Linear());
  EXPECT_ERROR(Noisy().LoadCheckpoint(scratch_ / "good"), "does not fit", "parameter 'a'");
  EXPECT_ERROR(Linear(kFloat32).LoadCheckpoint(scratch_ / "good"), "declared as float32");
  EXPECT_ERROR(Model(model.program()).SaveCheckpoint(scratch_ / "good"), "'a' is not set");
}

TEST_P(Training, ExportsOnlyWhatTheFetchesNeed) {
  const Model model = Noisy();
  model.Export(scratch_ / "whole", {}, {"y"});
  const Model whole = Model::Load(scratch_ / "whole", {place()});
  EXPECT_EQ(whole.program().Feeds(), Names{"x"});
  EXPECT_FALSE(exists(scratch_ / "whole/weight"));
  EXPECT_TENSOR(whole.Predict()({{"x", Dense("[[3, 5]]")}})["y"], Dense("[[1, 2]]"));

  model.Export(scratch_ / "top.pdmodel", {"h"}, {"y"}, Layout::kPdmodel);
  const Model top = Model::Load(scratch_ / "top.pdmodel", {place()});
  EXPECT_FALSE(top.Parameters().contains("w"));
  EXPECT_TENSOR(top.Predict()({{"h", Dense("[[3, 10]]")}})["y"], Dense("[[1, 2]]"));

  EXPECT_ERROR(model.Export(scratch_ / "bad", {"x"}, {"loss"}), "need more feeds: target");
  EXPECT_ERROR(model.Export(scratch_ / "bad", {"traget"}, {"y"}), "did you mean 'target'");
  EXPECT_FALSE(exists(scratch_ / "bad"));
}

TEST_P(Training, ExportsALoop) {
  const Batch feeds = {{"x", Seqs("[[1, 2], [3]]")}, {"h0", Column("[0, 1]")}};
  With(Rnn(kDoubling) + "loss = mean(y)", feeds, {}).Export(scratch_ / "rnn", {}, {"y"});
  EXPECT_TENSOR(Model::Load(scratch_ / "rnn", {place()}).Predict()(feeds)["y"],
                Seqs("[[1, 4], [5]]"));
}

}  // namespace
}  // namespace lodflow::test
