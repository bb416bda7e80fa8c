// Programs that Fluid 1.8.5 and Paddle 2.6 built, with their results. tests/fluid/record.py
// describes the folders, and docs/fluid.md says how to write them again.
#include <algorithm>
#include <sstream>

#include "api/model.h"
#include "framework/io/json.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// Each is "<folder>/<scenario>.<kind>".
Names Fixtures() {
  Names names;
  std::error_code missing;
  for (const char* folder : {"tests/fluid/fixtures", "tests/fluid/paddle2_fixtures"}) {
    for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
      names.push_back(entry.path());
    }
  }
  std::ranges::sort(names);
  return names;
}

std::vector<Batch> ReadBatches(const Path& path, const BlockDesc& declarations) {
  std::vector<Batch> batches;
  std::istringstream lines(ReadFile(path));
  for (std::string line; std::getline(lines, line);) {
    batches.push_back(ParseBatch(line, declarations));
  }
  return batches;
}

// With `backward`, lodflow's backward pass replaces Fluid's gradient operators.
void Replay(const Path& folder, const Options& options, bool backward) {
  SCOPED_TRACE(Format("optimize={}, backward={}", options.optimize, backward));
  const Model model = Model::Load(folder, options);
  const std::vector<Batch> feeds = ReadBatches(folder / "feed.jsonl", model.program().blocks[0]);
  const std::vector<Batch> expected =
      ReadBatches(folder / "expected.jsonl", model.program().blocks[0]);
  ASSERT_EQ(feeds.size(), expected.size());
  const Names names = NamesOf(expected.at(0));
  const Function run = backward ? model.Differentiate("loss", names) : model.Predict(names);
  for (size_t i = 0; i < feeds.size(); ++i) {
    Batch results = run(feeds[i]);
    for (const auto& [name, value] : expected[i]) {
      EXPECT_TENSOR(results[name], value) << name << " of batch " << i;
    }
  }
}

class FluidFixtures : public OnEachPlace {};
ON_EACH_PLACE(FluidFixtures);

TEST_P(FluidFixtures, GiveFluidsResults) {
  ASSERT_FALSE(Fixtures().empty()) << "run the tests from the root of the checkout";
  for (const std::string& name : Fixtures()) {
    SCOPED_TRACE(name);
    const Path folder = name;
    for (const bool optimize : {true, false}) {
      const Options options = {.place = place(), .optimize = optimize};
      Replay(folder, options, false);
      if (name.ends_with(".gradients")) Replay(folder, options, true);
    }
  }
}

TEST(FluidFixture, GivesTheSameOnceExported) {
  for (const std::string& name : Fixtures()) {
    if (name.ends_with(".training")) continue;
    SCOPED_TRACE(name);
    const Path folder = name;
    const Model model = Model::Load(folder);
    const BlockDesc& block = model.program().blocks[0];
    const Batch feeds = ReadBatches(folder / "feed.jsonl", block).at(0);
    Batch expected = ReadBatches(folder / "expected.jsonl", block).at(0);
    std::erase_if(expected, [](const auto& entry) { return ForwardName(entry.first).has_value(); });
    const Scratch scratch;
    model.Export(scratch / "m", NamesOf(feeds), NamesOf(expected));
    Batch results = Model::Load(scratch / "m").Predict()(feeds);
    for (const auto& [fetch, value] : expected) EXPECT_TENSOR(results[fetch], value) << fetch;
  }
}

}  // namespace
}  // namespace lodflow::test
