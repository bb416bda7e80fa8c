// What the shared Fluid models compute.
#include <rapidjson/document.h>
#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>

#include "api/model.h"
#include "framework/io/json.h"
#include "framework/io/program_io.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

std::string Text(const rapidjson::Value& value) {
  rapidjson::StringBuffer text;
  rapidjson::Writer<rapidjson::StringBuffer> writer(text);
  value.Accept(writer);
  return text.GetString();
}

class ModelResults : public OnEachPlace {
 protected:
  void SetUp() override {
    OnEachPlace::SetUp();
    SKIP_WITHOUT_SHARED_FILES();
  }

  static Path Folder(const std::string& name) { return SharedFolder() / "models" / name; }

  static void ExpectReproduced(const std::string& name, const std::vector<std::string>& flags) {
    rapidjson::Document expected;
    expected.Parse(ReadFile(Folder(name) / "expected.json").c_str());
    ASSERT_FALSE(expected["cases"].Empty());
    for (const auto& c : expected["cases"].GetArray()) {
      for (const std::string optimize : {"true", "false"}) {
        SCOPED_TRACE(Format("{}, optimize={}", name, optimize));
        std::vector<std::string> all = {"--feed=-", "--optimize=" + optimize,
                                        "--place=" + ToString(place())};
        all.insert(all.end(), flags.begin(), flags.end());
        const Outcome run = Command("run_program", all, Text(c["feed"]));
        ASSERT_EQ(run.status, 0) << run.err;
        const Batch right = ParseBatch(Text(c["fetch"]), Declaring(c["fetch"]));
        Batch results = ParseBatch(run.out, Declaring(c["fetch"]));
        for (const auto& [fetch, value] : right) EXPECT_TENSOR(results[fetch], value) << fetch;
      }
    }
  }

  static BlockDesc Declaring(const rapidjson::Value& tensors) {
    BlockDesc block;
    for (const auto& member : tensors.GetObject()) block.AddVar({member.name.GetString()});
    return block;
  }

  // Values in ±0.1, or ids of 0 and 1, in three sequences if there is a LoD.
  static LoDTensor RandomValue(const VarDesc& var, uint64_t seed) {
    Dims dims = var.dims;
    if (dims[0] == kUnknown) dims[0] = 9;
    std::vector<double> values = ToDoubles(Noise(dims, seed));
    for (double& value : values) value = IsFloat(var.dtype) ? value / 10 : (value > 0 ? 1 : 0);
    return FromDoubles(values, var.dtype, dims, var.lod_level > 0 ? LoD{{0, 2, 8, 9}} : LoD());
  }
};
ON_EACH_PLACE(ModelResults);

TEST_P(ModelResults, CompleteModelsReproduceTheirExpectedResults) {
  for (const std::string name :
       {"lac-seg", "rumor-lstm", "srl-db-lstm", "goal-entity-lstm", "uci-housing"}) {
    ExpectReproduced(name, {"--program=" + (Folder(name) / "model").string()});
  }
  // These cases feed smaller images than the program declares.
  ProgramDesc program = ReadProgram(Folder("conv-bn-combined") / "model.pdmodel");
  program.blocks[0].FindVar("image")->dims = {kUnknown, 3, kUnknown, kUnknown};
  const Scratch scratch;
  WriteProgram(program, scratch / "__model__");
  ExpectReproduced("conv-bn-combined",
                   {"--program=" + (scratch / "__model__").string(),
                    "--params=" + (Folder("conv-bn-combined") / "model.pdiparams").string()});
}

TEST_P(ModelResults, ProgramsWithoutParametersRunWithRandomOnes) {
  for (const std::string name :
       {"lac-2018-program", "lac-pos-program", "lac-rank-program", "slot-dnn-program"}) {
    SCOPED_TRACE(name);
    const ProgramDesc program = ReadProgram(Folder(name) / "__model__");
    Batch parameters;
    Batch feeds;
    for (const VarDesc& var : program.Parameters())
      parameters[var.name] = RandomValue(var, parameters.size());
    for (const std::string& feed : program.Feeds()) {
      feeds[feed] = RandomValue(*program.blocks[0].FindVar(feed), feeds.size());
    }
    const auto run = [&](const Options& options) {
      Model model(program, options);
      model.SetParameters(parameters);
      return model.Predict()(feeds).at(program.Fetches().at(0));
    };
    const LoDTensor result = run({.place = place()});
    EXPECT_EQ(result.dims()[0], name == "slot-dnn-program" ? 3 : 9);
    EXPECT_TRUE(std::ranges::all_of(ToDoubles(result), [](double v) { return std::isfinite(v); }));
    EXPECT_TENSOR(result, run({.optimize = false}));
  }
}

TEST_P(ModelResults, FluidsGradientOperatorsAgreeWithOurBackwardPass) {
  Model model(ReadProgram(Folder("ctr-dnn-train") / "main_program"), {.place = place()});
  model.RunStartup(ReadProgram(Folder("ctr-dnn-train") / "startup_program"));
  const Batch feeds = WithReal(kFloat32, {{"cvm_input", Noise({4, 3672}, 1)},
                                          {"label_ctr", Column("[1, 0, 0, 1]")},
                                          {"ins_weight", Column("[1, 2, 0.5, 1]")}});
  Names gradients;
  std::ranges::transform(NamesOf(model.Parameters()), std::back_inserter(gradients), GradientName);
  ASSERT_EQ(gradients.size(), 12U);
  Batch serialized = model.Predict(gradients)(feeds);
  for (const auto& [name, ours] : model.Differentiate("loss_ctr", gradients)(feeds)) {
    // Some are far below 1, where the tolerance would be absolute.
    const auto size = [](double value) { return std::abs(value); };
    const double largest = size(std::ranges::max(ToDoubles(ours), {}, size));
    ASSERT_GT(largest, 0) << name;
    EXPECT_TENSOR(serialized[name], ours, 1e-5 * largest) << name;
  }
}

}  // namespace
}  // namespace lodflow::test
