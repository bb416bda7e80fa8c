#include <thread>

#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

class Executor : public OnEachPlace {
 protected:
  static Model Load(const std::string& script, const Batch& feeds, uint64_t seed = 0) {
    return Model(Script(script, feeds), {.place = place(), .seed = seed});
  }
};
ON_EACH_PLACE(Executor);

TEST_P(Executor, NoResultSharesMemoryWithAnotherOrWithAFeed) {
  const Batch feeds = {{"x", Dense("[1, 2]")}};
  const Model model = Load("y = scale(x, scale=2); a = assign(y); b = assign(y)", feeds);
  for (const Names& fetches : {Names{"a", "b"}, {"y", "a", "y", "b"}, {"x", "x"}}) {
    std::vector<LoDTensor> results;
    model.Evaluate(fetches).Run(feeds, results);
    std::set<const void*> addresses = {feeds.at("x").raw_data()};
    for (const LoDTensor& result : results) {
      EXPECT_TRUE(addresses.insert(result.raw_data()).second) << Join(fetches);
      EXPECT_TENSOR(result, Dense(fetches[0] == "x" ? "[1, 2]" : "[2, 4]"));
    }
  }
}

TEST_P(Executor, AFailedStepChangesNothing) {
  const std::string script = R"(param w; param count; count = increment(count)
      rows = lookup_table(w, ids); noise = uniform_random(shape=[1], dtype=6, min=0.5); loss = elementwise_mul(rows, noise))";
  const Batch parameters = {{"w", Column("[1, 2]")}, {"count", Dense("[0]", kInt64)}};
  Batch declared = parameters;
  const Batch good = {{"ids", declared["ids"] = Column("[0, 1]", kInt64)}};
  const auto train = [&](bool with_bad_steps) {
    Model model = Load(script, declared);
    model.SetParameters(parameters);
    const Function step = model.Minimize("loss", {"adam", 0.1}, {"loss"});
    for (int i = 0; i < 3; ++i) {
      step(good);
      if (!with_bad_steps) continue;
      EXPECT_ERROR(step({{"ids", Column("[0, 7]", kInt64)}}), "id 7");
      EXPECT_ERROR(step({{"ids", Column("[-1, 0]", kInt64)}, {"w", Column("[8, 9]")}}), "id -1");
    }
    return model.Parameters();
  };
  Batch undisturbed = train(false);
  EXPECT_EQ(ToString(undisturbed["count"]), "[3]");
  EXPECT_LT(ToDoubles(undisturbed["w"])[0], 0.9);
  for (const auto& [name, value] : train(true)) EXPECT_TENSOR(value, undisturbed[name], 0) << name;
}

TEST_P(Executor, AnInterruptedStepChangesNothing) {
  const Batch feeds = {{"w", Dense("[4]")}, {"n", Dense("[50]", kInt64)}};
  const std::string script = R"(param w; loss = square(w); i = fill_constant(shape=[1], dtype=3)
      more = less_than(i, n); while(more) { i = increment(i); more = less_than(i, n) })";
  int patience = 40;
  Model model(Script(script, feeds),
              {.place = place(), .should_stop = [&] { return --patience == 0; }});
  model.SetParameters({{"w", Dense("[1]")}});
  const Function step = model.Minimize("loss", {"sgd", 0.25}, {"i"});
  EXPECT_THROW(step(feeds), Interrupted);
  EXPECT_EQ(ToString(model.Parameters()["w"]), "[1]");
  EXPECT_EQ(ToString(step(feeds)["i"]), "[50]");
  EXPECT_EQ(ToString(model.Parameters()["w"]), "[2]");
}

TEST(Loops, ThatAreOneOperatorCanBeStoppedInside) {
  const Batch feeds = {{"x", Noise({20'000, 1}, 0, {{0, 10'000, 20'000}})},
                       {"h0", Noise({2, 1}, 1)}};
  const ProgramDesc program =
      Script(Rnn("s = sum([h xt]); next = tanh(s); out = assign(next)"), feeds);
  for (const int threads : {1, 2}) {
    int patience = 100;
    size_t operators = 0;
    const Model model(program, {.threads = threads,
                                .should_stop = [&] { return --patience == 0; },
                                .profile = [&](auto times) { operators = times.size(); }});
    const Function run = model.Predict({"y"});
    EXPECT_THROW(run(feeds), Interrupted);
    EXPECT_TENSOR(run(feeds)["y"], Model(program).Predict({"y"})(feeds)["y"]);
    EXPECT_LT(operators, 100);
  }
}

// The gradient is infinite, and Adam divides it by its own size.
TEST_P(Executor, ANanFromTheOptimizerIsFoundInTime) {
  const Batch parameters = {{"w", Dense("[0]")}};
  Model model(Script("param w; loss = sqrt(w)", parameters), {.place = place(), .check_nan = true});
  model.SetParameters(parameters);
  EXPECT_ERROR(model.Minimize("loss")(), "operator adam", "not finite");
  EXPECT_EQ(ToString(model.Parameters()["w"]), "[0]");
}

TEST_P(Executor, AnErrorInAMergedStepNamesTheOperatorsAsWritten) {
  Batch feeds = {{"x", Seqs("[[[1, 2, 3]]]")},
                 {"w", Dense("[[1], [2], [3]]")},
                 {"b", Dense("[1]")},
                 {"u", Dense("[[1, 2, 3]]")},
                 {"h", Dense("[[1]]")}};
  const Model model = Load(
      "param b; p = mul(x, w); y = elementwise_add(p, b); "
      "f = gru(x, Weight=u); r = gru(x, h, u); z = sum([f r])",
      feeds);
  feeds["h"] = Dense("[[1], [2]]");
  EXPECT_ERROR(model.Predict({"z"})(feeds),
               "operator 2 (gru) and block 0, operator 3 (gru): ", "'h'");
  feeds["b"] = Dense("[NaN]");
  const Model checked(model.program(), {.place = place(), .check_nan = true});
  EXPECT_ERROR(checked.Predict({"y"})(feeds), "operator 1 (elementwise_add): ", "input Y ('b')");
}

// Each level makes a tensor of its own grow, so each takes two rounds to settle.
TEST(Loops, ThatNestDeeplyDoNotTakeExponentialTime) {
  std::string script;
  for (int depth = 0; depth < 30; ++depth) {
    script = Format(
        "v{0} = fill_constant(shape=[1]); while(yes) {{ v{0} = concat([v{0} v{0}]); "
        "{1}; yes = assign(yes) }}",
        depth, script);
  }
  EXPECT_ERROR(Model(Script(script, {{"yes", Dense("[false]", kBool)}})), "nest too deeply");
}

TEST_P(Executor, NothingWritesOverALiveView) {
  const Batch feeds = {{"w", Dense("[4]")}};
  const Function step = Load("param w; old = assign(w); loss = square(w)", feeds)
                            .Minimize("loss", {"sgd", 0.25}, {"old", "w"});
  Batch first = step(feeds);
  Batch second = step();
  EXPECT_EQ(Join(std::vector{feeds.at("w"), first["old"], first["w"], second["old"], second["w"]}),
            "[4], [4], [2], [2], [1]");
}

TEST_P(Executor, TrainsAParameterWhoseDeclaredSizeIsOpen) {
  const Batch feeds = {{"w", Dense("[4, -4]")}};
  ProgramDesc program = Script("param w; loss = square(w)", feeds);
  program.blocks[0].FindVar("w")->dims = {-1};
  const Function step = Model(program, {.place = place()}).Minimize("loss", {"adam", 1}, {"w"});
  EXPECT_ERROR(step(), "cannot train 'w'");
  EXPECT_TENSOR(step(feeds)["w"], Dense("[3, -3]"));
  EXPECT_TENSOR(step()["w"], Dense("[2, -2]"), 0.01);
}

TEST_P(Executor, AFedParameterIsKeptAsACopy) {
  Batch feeds = {{"w", Dense("[4]")}};
  const Function run = Load("param w; y = square(w)", feeds).Predict({"y"});
  EXPECT_ERROR(run(), "needs the parameters 'w'");
  run(feeds);
  feeds["w"].mutable_data<double>(Place::Cpu())[0] = 0;
  EXPECT_EQ(ToString(run()["y"]), "[16]");
}

TEST_P(Executor, PackedWeightsFollowEveryChange) {
  Batch feeds = {{"x", Dense("[[2]]")}, {"w", Dense("[[3]]")}};
  Model model = Load("param w; loss = mul(x, w)", feeds);
  const Function predict = model.Predict({"loss"});
  const Batch x = {{"x", feeds["x"]}};
  EXPECT_EQ(ToString(predict(feeds)["loss"]), "[6]");
  EXPECT_EQ(ToString(predict(x)["loss"]), "[6]");
  model.Minimize("loss", {"sgd", 1}, {"loss"})(x);
  EXPECT_EQ(ToString(predict(x)["loss"]), "[2]");
  model.SetParameters({{"w", Dense("[[5]]")}});
  EXPECT_EQ(ToString(predict(x)["loss"]), "[10]");

  // The caller keeps a pointer, and writes through it between runs.
  const Function product = Load("y = mul(x, w)", feeds).Predict({"y"});
  auto* w = feeds["w"].mutable_data<double>(Place::Cpu());
  product(feeds);
  *w = 7;
  EXPECT_EQ(ToString(product(feeds)["y"]), "[14]");
}

TEST_P(Executor, TakesFeedsFromAnyPlace) {
  LoDTensor x = Seqs("[[1, 2], [3]]");
  x.CopyFrom(x, place());
  for (const Place where : {Place::Cpu(), place()}) {
    const Model model(Script("y = sequence_pool(x, pooltype=SUM)", {{"x", x}}), {.place = where});
    EXPECT_EQ(ToString(model.Predict({"y"})({{"x", x}})["y"]), "[3, 3]");
  }
}

TEST_P(Executor, LeavesOutWhatLeadsNowhere) {
  const Batch feeds = {{"x", Dense("[2]")}, {"label", Dense("[1]")}, {"total", Dense("[0]")}};
  const Model model =
      Load("param total; y = square(x); loss = sum([y label]); total = sum([total x])", feeds);
  EXPECT_EQ(ToString(model.Predict({"y"})({{"x", Dense("[2]")}, {"total", Dense("[1]")}})["y"]),
            "[4]");
  EXPECT_EQ(ToString(model.Parameters()["total"]), "[3]");
  EXPECT_ERROR(model.Predict({"loss"})({{"x", Dense("[2]")}}), "needs 'label'");
}

TEST_P(Executor, TheSeedDecidesRandomValues) {
  const std::string script = R"(a = uniform_random(shape=[3]); b = uniform_random(shape=[3])
                                fixed = gaussian_random(shape=[3], seed=9))";
  const Function run = Load(script, {}).Predict({"a", "b", "fixed"});
  Batch first = run();
  Batch second = run();
  Batch other_seed = Load(script, {}, 1).Predict({"a", "fixed"})();
  EXPECT_TENSOR(Model(Script(script, {})).Predict({"a", "b"})()["a"], first["a"], 1e-6);
  for (const LoDTensor& other : {first["b"], second["a"], other_seed["a"]})
    EXPECT_NE(Difference(other, first["a"]), "");
  for (const LoDTensor& same : {second["fixed"], other_seed["fixed"]})
    EXPECT_TENSOR(same, first["fixed"], 0);
}

TEST_P(Executor, ReadersNeverSeeHalfAStep) {
  const Batch parameters = {{"a", Dense("[0, 0]")}, {"b", Dense("[0, 0]")}};
  Model model =
      Load("param a; param b; loss = sum([a b]); gap = elementwise_sub(a, b)", parameters);
  model.SetParameters(parameters);
  {
    std::vector<std::jthread> threads(4);
    for (int k = 0; k < 4; ++k) {
      threads[k] = std::jthread([&model, k] {
        const Function run =
            k < 2 ? model.Minimize("loss", {"sgd", 1}, {"gap"}) : model.Predict({"gap"});
        for (int i = 0; i < 300; ++i) ASSERT_EQ(ToString(run()["gap"]), "[0, 0]");
      });
    }
  }
  EXPECT_EQ(ToString(model.Parameters()["a"]), "[-600, -600]");
}

TEST_P(Executor, BadValuesNameTheirOperator) {
  const Batch feeds = {{"x", Seqs("[[1, 2], [3]]")},     {"other", Seqs("[[1], [2, 3]]")},
                       {"one", Column("[1]")},           {"row", Dense("[[1, 2]]")},
                       {"label", Column("[2]", kInt64)}, {"ints", Dense("[1, 0]", kInt64)},
                       {"i", Dense("[0]", kInt64)},      {"far", Dense("[99999999999]", kInt64)},
                       {"yes", Dense("[true]", kBool)}};
  const auto run = [&](const std::string& script) { Load(script, feeds).Predict({"y"})(feeds); };
  EXPECT_ERROR(run("y = elementwise_div(i, ints)"), "elementwise_div", "division by zero");
  EXPECT_ERROR(run("Loss=y = softmax_with_cross_entropy(row, label)"),
               "label 2 is outside the 2 classes");
  EXPECT_ERROR(run("y = sum([x one])"), "block 0, operator 0 (sum)", "'one'", "[1, 1]", "[3, 1]");
  EXPECT_ERROR(run("y = tanh(ints)"), "tanh", "no kernel for int64");
  EXPECT_ERROR(run("t = lod_rank_table(x); a = lod_tensor_to_array(other, t); y = "
                   "array_to_lod_tensor(a, t)"),
               "'other'", "must have the same LoD");
  EXPECT_ERROR(run("t = lod_rank_table(x); y = shrink_rnn_memory(one, t, i)"),
               "1 items, but 2 sequences are running");
  EXPECT_ERROR(run("t = lod_rank_table(x); y = reorder_lod_tensor_by_rank(one, t)"), "1 items",
               "2 sequences");
  EXPECT_ERROR(
      run("t = lod_rank_table(x); a = write_to_array(X=x, I=i); y = array_to_lod_tensor(a, t)"),
      "entry 1 was never written");
  EXPECT_ERROR(run("a = write_to_array(X=x, I=i); y = read_from_array(X=a, I=label)"),
               "entry 2 was never written");
  EXPECT_ERROR(run("a = write_to_array(X=x, I=far); y = lod_array_length(a)"),
               "99999999999 is outside");
  EXPECT_ERROR(run("y = select_input([x x], label)"), "is 2, but there are 2 choices");
  EXPECT_ERROR(run("var y; while(yes) { y = assign(x) }"), "would never end", "'yes'");
  EXPECT_ERROR(run("var y; while(yes) { y = sum([x one]); yes = logical_not(yes) }"),
               "block 1, operator 0 (sum)");
  EXPECT_ERROR(run("var y; no = logical_not(yes); while(no) { y = assign(x); no = assign(no) }"),
               "cannot fetch 'y'");
}

TEST(Feeds, AreRefusedOnlyIfTheRunOverwritesThemUnread) {
  const Batch feeds = {{"x", Seqs("[[1, 2]]")},
                       {"h0", Dense("[[1]]")},
                       {"k", Dense("[5]")},
                       {"yes", Dense("[false]", kBool)}};
  for (const bool optimize : {false, true}) {
    const auto run = [&](const std::string& script, const Names& fetches,
                         const std::string& also = "k") {
      Batch fed = feeds;
      fed[also] = feeds.at("k");
      const Model model(Script(script + Rnn(kDoubling), feeds), {.optimize = optimize});
      return ToString(model.Predict(fetches)(fed)[fetches[0]]);
    };
    const std::string set = "k = fill_constant(shape=[1], dtype=6, value=3)";
    const std::string maybe_set =
        Format("while(yes) {{ {}; z = assign(k); yes = logical_not(yes) }}", set);
    EXPECT_EQ(run("unused = square(k); " + set, {"k", "y"}), "[3]");
    EXPECT_EQ(run(set, {"y"}), "[[3, 8]]");
    EXPECT_EQ(run(maybe_set, {"k", "y"}), "[5]");
    EXPECT_ERROR(run(set, {"k", "y"}), "cannot feed 'k': the program computes it");
    EXPECT_ERROR(run("z = square(h0); " + maybe_set, {"z"}), "cannot feed 'k'");
    EXPECT_ERROR(run("", {"y"}, "next"), "cannot feed 'next': it is local to block 1");
  }
}

TEST(Feeds, AreCheckedAgainstTheirDeclarations) {
  const Model model(Script("y = square(x); t = lod_rank_table(x)", {{"x", Seqs("[[[1, 2]]]")}}));
  const Function run = model.Predict({"y"});
  EXPECT_ERROR(run({{"x", Seqs("[[[1, 2]]]", kFloat32)}}), "feed 'x'",
               "is float32, but is declared as float64");
  EXPECT_ERROR(run({{"x", Seqs("[[[1, 2, 3]]]")}}), "[1, 3]", "[-1, 2]");
  EXPECT_ERROR(run({{"x", Nested("[[[[1, 2]]]]")}}), "2 LoD level(s)", "lod_level 1");
  EXPECT_ERROR(run({{"x", Seqs("[[[1, 2]]]")}, {"z", Dense("[1]")}}), "cannot feed 'z'");
  EXPECT_ERROR(run({{"x", Seqs("[[[1, 2]]]")}, {"y", Seqs("[[[1, 2]]]")}}),
               "cannot feed 'y': the program computes it");
  LoDTensor shrunk = Seqs("[[[1, 2], [3, 4]]]");
  shrunk.Resize({1, 2});
  EXPECT_ERROR(run({{"x", shrunk}}), "ends at 2 but there are 1 rows");
  EXPECT_ERROR(model.Predict({"t"})({{"x", Seqs("[[[1, 2]]]")}}),
               "cannot fetch 't': it is a rank table");
}

}  // namespace
}  // namespace lodflow::test
