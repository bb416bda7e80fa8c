// `recurrent`. The fixtures hold one that Fluid saved with its recurrent_grad.
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// Each step gives y = w h + x + z, which is also the next h.
ProgramDesc StaticRnn(const Batch& feeds, std::string_view attributes = "") {
  ProgramDesc program = Script(Format(R"(
      [y] = recurrent([x z], [h0], ex_states=[h], states=[y], {}) {{
        p = elementwise_mul(h, w); y = sum([p x z])
      }}
      loss = square(y))",
                                      attributes),
                               feeds);
  program.blocks[0].AddVar({"y", VarDesc::Kind::kTensor, kFloat64, {kUnknown, kUnknown, 1}});
  for (const char* name : {"x", "z", "h", "y"}) {
    program.blocks[1].AddVar({name, VarDesc::Kind::kTensor, kFloat64, {kUnknown, 1}});
  }
  return program;
}

Batch Feeds() {
  return {{"x", Dense("[[[1], [2]], [[3], [4]], [[5], [6]]]")},
          {"z", Dense("[[[0], [1]], [[0], [0]], [[1], [0]]]")},
          {"h0", Column("[1, -1]")},
          {"w", Dense("[2]")}};
}

class StaticRnnOn : public OnEachPlace {};
ON_EACH_PLACE(StaticRnnOn);

TEST_P(StaticRnnOn, GivesValuesAndGradientsInBothDirections) {
  const Batch feeds = Feeds();
  for (const auto& [attributes, y] :
       {std::pair("", "[[[3], [1]], [[9], [6]], [[24], [18]]]"),
        std::pair("reverse=true", "[[[39], [27]], [[19], [12]], [[8], [4]]]")}) {
    const ProgramDesc program = StaticRnn(feeds, attributes);
    const Batch gradients = FiniteDifferences(program, feeds, "loss", NamesOf(feeds));
    for (const bool optimize : {true, false}) {
      const Model model(program, {.place = place(), .optimize = optimize});
      EXPECT_TENSOR(model.Predict({"y"})(feeds)["y"], Dense(y));
      Batch results = model.Differentiate("loss", NamesOf(gradients))(feeds);
      for (const auto& [name, value] : gradients) EXPECT_TENSOR(results[name], value) << name;
    }
  }
}

TEST_P(StaticRnnOn, RunsNoSteps) {
  Batch feeds = Feeds();
  feeds["x"] = feeds["z"] = FromDoubles({}, kFloat64, {0, 2, 1});
  const Model model(StaticRnn(feeds), {.place = place()});
  Batch results = model.Differentiate("loss", {"y", "x@GRAD", "h0@GRAD"})(feeds);
  EXPECT_EQ(results["y"].dims()[0], 0);
  EXPECT_TENSOR(results["x@GRAD"], feeds["x"]);
  EXPECT_TENSOR(results["h0@GRAD"], Column("[0, 0]"));
}

TEST_P(StaticRnnOn, RefusesInputsOfUnequalLength) {
  Batch feeds = Feeds();
  feeds["z"] = Noise({4, 2, 1}, 1);
  const Model model(StaticRnn(feeds), {.place = place()});
  EXPECT_ERROR(model.Predict({"y"})(feeds), "'z'", "4 steps", "has 3");
}

TEST(StaticRnn, RefusesStatesThatDoNotPair) {
  ProgramDesc program = StaticRnn(Feeds());
  program.blocks[0].ops[0].SetAttr("states", Names{"y", "p"});
  EXPECT_ERROR(Model{program}, "recurrent", "1 ex_states and 2 states");
}

TEST(StaticRnn, IsSavedAsItWasWritten) {
  const Scratch scratch;
  const Model model(StaticRnn(Feeds()));
  const LoDTensor y = model.Predict({"y"})(Feeds())["y"];
  model.Save(scratch / "model");
  const Model loaded = Model::Load(scratch / "model");
  EXPECT_EQ(loaded.program().blocks[0].ops[0].type, "recurrent");
  EXPECT_TENSOR(loaded.Predict({"y"})(Feeds())["y"], y);
}

}  // namespace
}  // namespace lodflow::test
