// Cells that the compiler knows nothing about become cells of the engine, with the same results.
#include "tests/support/published_cells.h"

#include "tests/support/environment.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using Start = LoopWriter::Start;

struct Trial {
  std::string cell;
  Place place;
  DataType real;
  int64_t width;
  /// How many short sequences one batch has.
  int64_t crowd = 19;
};

std::string ToString(const Trial& trial) {
  return Format("{}_{}_by_{}_{}_{}", trial.cell, trial.crowd, trial.width, trial.real,
                trial.place.is_host() ? "cpu" : "cuda");
}
void PrintTo(const Trial& trial, std::ostream* out) { *out << ToString(trial); }

// A GPU compiles a kernel for each width and type, so only a few cells meet all of its engines.
std::vector<Trial> Trials() {
  std::vector<Trial> trials;
  for (const std::string& cell : PublishedCells()) {
    trials.push_back({cell, Place::Cpu(), kFloat32, 40});
    trials.push_back({cell, Place::Cpu(), kFloat64, 7});
    trials.push_back({cell, Place::Cuda(), kFloat32, 40});
  }
  for (const char* cell : {"lstm_with_one_norm", "pytorch_gru", "indrnn", "softmax_filter"}) {
    for (const Place place : {Place::Cpu(), Place::Cuda()}) {
      for (const int64_t width : {20, 256, 300, 520}) {
        trials.push_back({cell, place, kFloat32, width});
      }
      trials.push_back({cell, place, kFloat64, 40});
      trials.push_back({cell, place, kFloat32, 40, 1400});
    }
  }
  return trials;
}

class PublishedCellTest : public testing::TestWithParam<Trial> {};
INSTANTIATE_TEST_SUITE_P(, PublishedCellTest, testing::ValuesIn(Trials()),
                         testing::PrintToStringParamName());

TEST_P(PublishedCellTest, IsCompiledAndMatchesThePlainPath) {
  const Trial& trial = GetParam();
  SKIP_WITHOUT(trial.place);
  Lengths crowd(trial.crowd);
  for (int64_t i = 0; i < trial.crowd; ++i) crowd[i] = (i * 3 + 1) % 5;
  const std::vector<Lengths> batches = {{0, 3, 9, 0, 1, 3}, crowd, {0, 0}};

  for (const auto& [reversed, start] : {std::pair{false, Start::kGiven},
                                        {true, Start::kGiven},
                                        {false, Start::kConstantIfRunning}}) {
    const LoopProgram loop =
        PublishedCell(trial.cell, trial.width, {.reversed = reversed}, start, batches);
    SCOPED_TRACE(loop.script);
    ASSERT_EQ(DifferenceFromPlainPath(loop, trial.place, trial.real), "");
    const LoopReport report = ReportsOn(loop).at(0);
    ASSERT_EQ(report.path, LoopReport::Path::kCell) << report.obstacle;
  }
}

}  // namespace
}  // namespace lodflow::test
