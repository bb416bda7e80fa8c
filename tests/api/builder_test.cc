#include "api/dynamic_rnn.h"
#include "framework/io/program_io.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

class BuilderOn : public OnEachPlace {};
ON_EACH_PLACE(BuilderOn);

TEST_P(BuilderOn, DynamicRnnTakesSeveralInputsMemoriesAndOutputs) {
  Builder b;
  const Var x = b.Input("x", {-1, 1}, 1, kFloat64);
  const Var z = b.Input("z", {-1, 1}, 1, kFloat64);
  const Var h0 = b.Input("h0", {-1, 1}, 0, kFloat64);
  const Var context = b.Input("context", {-1, 1}, 1, kFloat64);
  const Names outputs = DynamicRnn(b, {x, z}, [&](RnnStep& step) {
    const Var total = step.Memory(h0);
    const Var product = step.Memory({1}, 1, kFloat64);
    const Var bonus =
        b.Op("sequence_pool", {{"X", step.StaticInput(context)}}, {{"pooltype", "SUM"}});
    const Var next_total = b.Op("sum", {{"X", Names{total, step.Input(0), bonus}}});
    const Var next_product = b.Op("elementwise_mul", {{"X", product}, {"Y", step.Input(1)}});
    step.Update(total, next_total);
    step.Update(product, next_product);
    step.Output(next_total);
    step.Output(next_product);
  });
  EXPECT_EQ(Describe(b.ShapeOf(outputs[1])), "float64 [-1, 1], lod_level 1");
  const Var loss = b.Op("elementwise_mul", {{"X", outputs[0]}, {"Y", outputs[1]}});
  for (const Var& output : outputs) b.Fetch(output);

  const Model model(ParseProgram(SerializeProgram(b.program())), {.place = place()});
  Batch feeds = {{"x", Seqs("[[1], [], [2, 3]]")},
                 {"z", Seqs("[[4], [], [5, 6]]")},
                 {"h0", Column("[10, 20, 30]")},
                 {"context", Seqs("[[100, 200], [7], [400]]")}};
  Batch results = model.Predict()(feeds);
  EXPECT_EQ(ToString(results[outputs[0]]), "[[311], [], [432, 835]]");
  EXPECT_EQ(ToString(results[outputs[1]]), "[[4], [], [5, 30]]");
  const Batch expected = FiniteDifferences(b.program(), feeds, loss, NamesOf(feeds));
  results = model.Differentiate(loss, NamesOf(expected))(feeds);
  for (const auto& [name, value] : expected) EXPECT_TENSOR(results[name], value) << name;

  feeds["z"] = Seqs("[[4, 5], [], [6]]");
  EXPECT_ERROR(model.Predict()(feeds), "'z'", "must have the same LoD");
  const LoDTensor empty = Seqs("[[], []]");
  results =
      model.Predict()({{"x", empty}, {"z", empty}, {"h0", Column("[1, 2]")}, {"context", empty}});
  EXPECT_TENSOR(results[outputs[1]], empty);
}

TEST_P(BuilderOn, EachOptimizerLearnsARecurrentWeight) {
  Builder b;
  const Var x = b.Input("x", {-1, 1}, 1);
  const Var target = b.Input("target", {-1, 1}, 1);
  const Var w = b.Parameter("w", {1, 1}, Uniform(0.1));
  const Var frozen = b.Parameter("frozen", {1}, Constant(1));
  b.StopGradient(frozen);
  const Var y =
      DynamicRnn(b, {b.Op("elementwise_mul", {{"X", x}, {"Y", frozen}})}, [&](RnnStep& step) {
        const Var h = step.Memory({1}, 0);
        const Var next = b.Op("elementwise_add",
                              {{"X", step.Input(0)}, {"Y", b.Op("mul", {{"X", h}, {"Y", w}})}});
        step.Update(h, next);
        step.Output(next);
      })[0];
  const Var loss = b.Op("square", {{"X", b.Op("elementwise_sub", {{"X", y}, {"Y", target}})}});

  const Batch feeds = {{"x", Seqs("[[1, 0, 1], [1, 1]]", kFloat32)},
                       {"target", Seqs("[[1, 0.5, 1.25], [1, 1.5]]", kFloat32)}};
  for (const char* type : {"sgd", "momentum", "adagrad", "adam"}) {
    Model model(b.program(), {.place = place()});
    model.RunStartup(b.startup());
    const Function step = model.Minimize(loss, {type, 0.05});
    for (int i = 0; i < 400; ++i) step(feeds);
    EXPECT_TENSOR(model.Parameters()["w"], Column("[0.5]", kFloat32), 1e-3) << type;
    EXPECT_EQ(ToString(model.Parameters()["frozen"]), "[1]");
  }
}

TEST(Builder, NestsLoopsAndBranches) {
  Builder b;
  const Var x = b.Input("x", {1});
  const Var limit = b.Input("limit", {1});
  const Var y = b.Op("assign", {{"X", x}});
  const Var small = b.Op("less_than", {{"X", y}, {"Y", limit}});
  b.If(small, [&] {
    b.While(small, [&] {
      b.Write("square", {{"X", y}}, {{"Out", y}});
      b.Write("less_than", {{"X", y}, {"Y", limit}}, {{"Out", small}});
    });
  });
  const Batch feeds = {{"x", Dense("[2]", kFloat32)}, {"limit", Dense("[10]", kFloat32)}};
  Batch results = Model(b.program()).Differentiate(y, {y, "x@GRAD"})(feeds);
  EXPECT_EQ(ToString(results[y]) + ToString(results["x@GRAD"]), "[16][32]");
}

TEST(Builder, ThrowsAtTheLineWithTheMistake) {
  Builder b;
  const Var x = b.Input("x", {-1, 3}, 1);
  const Var w = b.Parameter("w", {4, 2}, Gaussian(1));
  EXPECT_ERROR(b.Op("mul", {{"X", x}, {"Y", w}}), "3 columns but Y has 4 rows");
  EXPECT_ERROR(b.Op("mull", {}), "no operator 'mull'");
  EXPECT_ERROR(b.Input("x", {1}), "declared twice");
  EXPECT_ERROR(DynamicRnn(b, {w}, [](RnnStep&) {}), "has no LoD");
  EXPECT_ERROR(DynamicRnn(b, {x}, [](RnnStep& step) { step.Memory({2}, 0); }), "never updated");
  EXPECT_ERROR(
      DynamicRnn(b, {x}, [](RnnStep& step) { step.Update(step.Memory({2}, 0), step.Input(0)); }),
      "[-1, 2] cannot be updated with float32 [-1, 3]");

  // The builder is still usable.
  b.Fetch(b.Op("sequence_pool", {{"X", x}}));
  EXPECT_EQ(
      ToString(
          Model(b.program()).Predict()({{"x", Seqs("[[[1, 2, 3]]]", kFloat32)}}).begin()->second),
      "[[1, 2, 3]]");
}

}  // namespace
}  // namespace lodflow::test
