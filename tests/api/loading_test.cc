// Loading takes what was meant, or says that it has not.
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// The product of `x` and these parameters, in this order.
Model Chain(const Names& names, const char* value = "[1]") {
  Batch parameters;
  std::string script = "y = assign(x)";
  std::string last = "y";
  for (const std::string& name : names) {
    parameters[name] = Dense(value);
    script += Format("; param {0}; after_{0} = elementwise_mul({1}, {0})", name, last);
    last = "after_" + name;
  }
  Batch declared = parameters;
  declared["x"] = Dense("[1]");
  Model model(Script(Format("{}; loss = assign({})", script, last), declared));
  model.SetParameters(parameters);
  return model;
}

TEST(Loading, ReturnsTheParametersThatItDidNotSet) {
  const Scratch scratch;
  Chain({"body", "old_head"}, "[2]").Save(scratch / "m");
  Model model = Chain({"body", "head"});
  EXPECT_EQ(model.LoadParameters(scratch / "m"), Names{"head"});
  EXPECT_EQ(ToString(model.Parameter("body")), "[2]");
}

TEST(Loading, RefusesAnAutomaticNameOfFluidsThatIsAnotherLayers) {
  const Scratch scratch;
  Chain({"table", "fc_0.w_0"}, "[2]").Save(scratch / "m");
  Model model = Chain({"fc_0.w_0", "table", "fc_1.w_0"});
  EXPECT_ERROR(model.LoadParameters(scratch / "m"), "'fc_0' is another layer");
  EXPECT_EQ(ToString(model.Parameter("table")), "[1]");
  EXPECT_EQ(Chain({"table", "fc_0.w_0", "head"}).LoadParameters(scratch / "m"), Names{"head"});
}

TEST(Loading, RefusesACheckpointOfAnotherOptimizerInEitherOrder) {
  const Scratch scratch;
  for (const std::string type : {"adagrad", "sgd"}) {
    const Model trained = Chain({"w"});
    trained.Minimize("loss", {type})({{"x", Dense("[1]")}});
    trained.SaveCheckpoint(scratch / "state");

    Model model = Chain({"w"});
    model.Minimize("loss");
    EXPECT_ERROR(model.LoadCheckpoint(scratch / "state"), type + ", not of adam");
    EXPECT_EQ(ToString(model.Parameter("w")), "[1]");

    Model resumed = Chain({"w"});
    resumed.LoadCheckpoint(scratch / "state");
    EXPECT_ERROR(resumed.Minimize("loss"), type + ", not of adam");
    resumed.Minimize("loss", {type});
    resumed.Minimize("loss");  // A second optimizer may join the one that was resumed.
  }
}

}  // namespace
}  // namespace lodflow::test
