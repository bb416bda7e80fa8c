// Random loops give the same results compiled and on the plain path. LODFLOW_RANDOM_STEPS=10 runs
// ten times as many.
#include <cstdlib>

#include "tests/support/environment.h"
#include "tests/support/random_loop.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

int Multiple() {
  const char* text = std::getenv("LODFLOW_RANDOM_STEPS");
  return text == nullptr ? 1 : std::max(1, std::stoi(text));
}

void ExpectSameResults(int seed, Place place, DataType real) {
  const LoopProgram loop = RandomLoop(seed);
  EXPECT_EQ(DifferenceFromPlainPath(loop, place, real), "")
      << Format("seed {}, fetching {}, with a loss of {}:\n{}", seed, Join(loop.outputs),
                Join(loop.scored), loop.script);
}

constexpr int kSeedsInAGroup = 50;
constexpr int kGroups = 8;

class RandomStepsOnCpu : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomStepsOnCpu, testing::Range(0, kGroups* Multiple()));

TEST_P(RandomStepsOnCpu, MatchThePlainPath) {
  for (int i = 0; i < kSeedsInAGroup; ++i) {
    const int seed = GetParam() * kSeedsInAGroup + i;
    ExpectSameResults(seed, Place::Cpu(), kFloat64);
    if (seed % 3 == 0) ExpectSameResults(seed, Place::Cpu(), kFloat32);
  }
}

// One step in eight has an obstacle, and some have no state that any output needs.
TEST(RandomSteps, AreAllRecognisedAndMostBecomeCells) {
  constexpr int kSeeds = kGroups * kSeedsInAGroup;
  int cells = 0;
  std::string obstacles;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const LoopProgram loop = RandomLoop(seed);
    const LoopReport report = ReportsOn(loop).at(0);
    EXPECT_NE(report.path, LoopReport::Path::kPlain) << report.obstacle << '\n' << loop.script;
    cells += report.path == LoopReport::Path::kCell ? 1 : 0;
    if (!report.obstacle.empty()) obstacles += Format("seed {}: {}\n", seed, report.obstacle);
  }
  EXPECT_GE(cells, kSeeds * 3 / 4) << obstacles;
}

// Each seed has kernels to compile, so it is a test of its own, which any shard can take.
class RandomStepsOnGpu : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, RandomStepsOnGpu, testing::Range(0, 48 * Multiple()),
                         [](const auto& test) { return Format("{}_cuda", test.param); });

TEST_P(RandomStepsOnGpu, MatchThePlainPath) {
  SKIP_WITHOUT(Place::Cuda());
  ExpectSameResults(GetParam(), Place::Cuda(), GetParam() % 6 == 5 ? kFloat64 : kFloat32);
}

}  // namespace
}  // namespace lodflow::test
