// The recurrent engine at sizes that reach each of its paths. tests/cases/recurrent.cc checks small
// cells, and their gradients against finite differences.
#include <cmath>
#include <random>

#include "operators/recurrent/engine/cuda/launch.h"
#include "operators/recurrent/engine/packing.h"
#include "tests/support/environment.h"
#include "tests/support/gradients.h"
#include "tests/support/recurrent_reference.h"
#include "tests/support/simd_targets.h"

namespace lodflow::test {
namespace {

LoD RandomLoD(int64_t count, int64_t longest) {
  std::mt19937 random(count);
  std::vector<int64_t> lengths(count);
  for (int64_t& length : lengths) length = random() % (longest + 1);
  lengths[count / 2] = longest;
  return LoD::FromLengths({lengths});
}

class Recurrent : public OnEachPlace {
 protected:
  // The values are the reference's, and the gradients those of float64 on one thread of the CPU.
  static void Check(Case c, const std::string& result, int threads = 2) {
    SCOPED_TRACE(c.name);
    c.script += Format("; loss = elementwise_mul({}, weights)", result);
    Names fetches;
    std::ranges::transform(NamesOf(c.feeds), std::back_inserter(fetches), GradientName);
    c.feeds["weights"] = Noise(c.expected.at(result).dims(), 7);
    const Model plain(Script(c.script, c.feeds), {.threads = 1, .optimize = false});
    Batch expected = plain.Differentiate("loss", fetches)(c.feeds);
    expected.insert(c.expected.begin(), c.expected.end());
    for (const DataType real : {kFloat32, kFloat64}) {
      const Batch feeds = WithReal(real, c.feeds);
      const Model model(Script(c.script, feeds, real), {.place = place(), .threads = threads});
      Batch results = model.Differentiate("loss", NamesOf(expected))(feeds);
      for (const auto& [name, value] : WithReal(real, expected)) {
        EXPECT_TENSOR(results[name], value, real == kFloat32 ? 1e-4 : 1e-10) << name;
      }
    }
  }

  static void CheckBothCells(int64_t width, const LoD& lod, int threads = 2) {
    for (const std::string type : {"lstm", "gru"}) {
      const std::string name =
          Format("{} of width {}, {} sequences", type, width, lod.NumElements());
      const bool odd = width % 2 != 0;
      Check(SideBySide(RecurrentCase(name, {type, width, 0, lod, false, odd, true}),
                       RecurrentCase("", {type, width, 0, lod, true, !odd, false, "tanh", 0, 1})),
            "y", threads);
    }
  }
};
ON_EACH_PLACE(Recurrent);

TEST_P(Recurrent, AnyWidth) {
  for (const int64_t width : {1, 31, 32, 33, 100, 128, 200, 256, 300, 383, 520}) {
    CheckBothCells(width, LoD::FromLengths({{3, 0, 7, 1}}));
  }
}

TEST_P(Recurrent, EachSimdTarget) {
  if (!place().is_host()) GTEST_SKIP() << "only the CPU has them";
  OnEachSimdTarget([] { CheckBothCells(37, RandomLoD(9, 5)); });
}

TEST_P(Recurrent, MoreSequencesThanRunAtOnce) {
  CheckBothCells(5, RandomLoD(1500, 3));
  CheckBothCells(40, RandomLoD(500, 4), 3);
  if (place().is_host()) return;
  CheckBothCells(160, RandomLoD(300, 4));
  CheckBothCells(260, RandomLoD(100, 5));
  CheckBothCells(390, RandomLoD(180, 2));
  CheckBothCells(1001, RandomLoD(24, 2));
  CheckBothCells(1001, RandomLoD(3, 3));
  CheckBothCells(1030, RandomLoD(2, 3));
}

TEST_P(Recurrent, StepsPassFromKernelToKernelAsSequencesEnd) {
  if (place().is_host()) GTEST_SKIP() << "the CPU has one path";
  std::vector<int64_t> lengths(1100, 1);
  for (int64_t i = 0; i < 30; ++i) lengths[30 * i] = i < 10 ? 4 + i : 3;
  CheckBothCells(390, LoD::FromLengths({lengths}));
  CheckBothCells(610, LoD::FromLengths({{2, 9, 2, 2, 2, 3, 2, 2, 5, 2, 2, 2, 7, 2, 3}}));
}

TEST_P(Recurrent, OneSequenceFarLongerThanTheRest) {
  CheckBothCells(36, LoD::FromLengths({{1, 1000, 1, 2}}), 4);
}

TEST_P(Recurrent, AWideCellOnItsOwn) {
  Check(RecurrentCase("lstm", {.width = 200, .first_states = true}), "h0");
  Check(RecurrentCase("lstmp", {"lstmp", 600, 70, RandomLoD(5, 4), true, true, true}), "h0");
}

TEST(RecurrentTf32, StaysCloseToFloat32_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  for (const std::string type : {"lstm", "gru"}) {
    const Case c = RecurrentCase(type, {.type = type, .width = 410, .lod = RandomLoD(60, 3)});
    const Batch feeds = WithReal(kFloat32, c.feeds);
    const auto run = [&](bool tf32) {
      const Model model(Script(c.script, feeds, kFloat32), {.place = Place::Cuda(), .tf32 = tf32});
      return model.Differentiate("h0", {"h0", "Input0@GRAD"})(feeds);
    };
    Batch rounded = run(true);
    for (const auto& [name, value] : run(false)) {
      EXPECT_TENSOR(rounded[name], value, 2e-3) << type << " " << name;
      EXPECT_NE(Difference(rounded[name], value, 1e-6), "") << type << " " << name;
    }
  }
}

TEST(RecurrentTf32, SpreadsANanToEveryUnitOfTheNextStep_cuda) {
  SKIP_WITHOUT(Place::Cuda());
  constexpr int64_t kWidth = 410;
  const LoD lod = LoD::FromLengths({std::vector<int64_t>(40, 2)});
  const Case c = RecurrentCase("lstm", {.width = kWidth, .lod = lod});
  Batch feeds = WithReal(kFloat32, c.feeds);
  feeds["Input0"].mutable_data<float>(Place::Cpu())[0] = NAN;
  const Model model(Script(c.script, feeds, kFloat32), {.place = Place::Cuda(), .tf32 = true});
  const std::vector<double> h = ToDoubles(model.Predict({"h0"})(feeds)["h0"]);
  EXPECT_EQ(std::ranges::count_if(h, [](double value) { return std::isnan(value); }), 1 + kWidth);
}

TEST_P(Recurrent, APairMayDifferInWidthAndSequences) {
  const Case first = RecurrentCase("", {.width = 40});
  for (const RecurrentSetup& setup :
       {RecurrentSetup{.width = 70, .number = 1}, {.width = 40, .lod = {{0, 2, 9}}, .number = 1}}) {
    Case both = RecurrentCase("pair", setup);
    both.script += "; " + first.script;
    both.feeds.insert(first.feeds.begin(), first.feeds.end());
    both.expected.insert(first.expected.begin(), first.expected.end());
    Check(both, "h0");
  }
}

TEST_P(Recurrent, ShapesThatDoNotFitAreNamed) {
  const Case c = RecurrentCase("", {.first_states = true});
  const auto run_with = [&](const std::string& name, const LoDTensor& value) {
    Batch feeds = c.feeds;
    feeds[name] = value;
    Model(Script(c.script, feeds), {.place = place()}).Predict({"h0"})(feeds);
  };
  EXPECT_ERROR(run_with("Bias0", Noise({1, 14}, 0)), "without use_peepholes", "Bias0", "[1, 8]");
  EXPECT_ERROR(run_with("H00", Noise({2, 2}, 0)), "lstm", "H00", "[3, 2]");
  EXPECT_ERROR(run_with("Input0", Noise({6, 8}, 0)), "Input0", "no LoD");
  EXPECT_ERROR(run_with("Weight0", Noise({3, 8}, 0)), "Weight0", "[3, 12]");
}

TEST(PackSequences, RunsEachSequenceOnceAndBalancesTheClusters) {
  constexpr int kClusters = 7;
  constexpr int kPacks = 4;
  const LoD lod = RandomLoD(200, 50);
  const auto segments =
      recurrent::PackSequences(recurrent::SortedSequences({.lod = lod}), kClusters, kPacks);
  std::vector<int64_t> lengths(lod.NumElements());
  std::vector<int> rows(kClusters);
  for (int pack = 0; pack < kClusters * kPacks; ++pack) {
    int steps = 0;
    for (int segment = pack; segment >= 0; segment = segments[segment].next) {
      EXPECT_EQ(segments[segment].row, lod[0][segments[segment].index]);
      lengths[segments[segment].index] += segments[segment].length;
      steps += segments[segment].length;
    }
    EXPECT_EQ(segments[pack].steps, steps);
    EXPECT_TRUE(pack % kPacks == 0 || steps <= segments[pack - 1].steps);
    rows[pack / kPacks] += steps;
  }
  EXPECT_EQ(LoD::FromLengths({lengths}), lod);
  EXPECT_LT(std::ranges::max(rows), std::ranges::min(rows) * 1.1);
}

TEST(PackSequences, GivesTheExampleInTheClusterKernel) {
  const auto segments = recurrent::PackSequences(
      recurrent::SortedSequences({.lod = LoD::FromLengths({{7, 5, 4, 2, 1}})}), 1, 2);
  const auto steps = [&](int pack) {
    std::string letters;
    for (int i = pack; i >= 0; i = segments[i].next)
      letters.append(segments[i].length, static_cast<char>('A' + segments[i].index));
    return letters;
  };
  EXPECT_EQ(steps(0), "AAAAAAADDE");
  EXPECT_EQ(steps(1), "BBBBBCCCC");
}

TEST(WrapSequences, RunsEachStepOnceAndInOrder) {
  for (const int packs : {1, 8, 56, 190}) {
    const LoD lod = RandomLoD(200, 50);
    const auto sequences = recurrent::SortedSequences({.lod = lod});
    const auto pieces = recurrent::WrapSequences(sequences, lod.NumRows(), packs);
    std::vector<int> times(lod.NumRows(), -1);
    for (int pack = 0; pack < packs; ++pack) {
      int time = 0;
      for (int i = pack; i >= 0; i = pieces[i].next) {
        for (int step = pieces[i].begin; step < pieces[i].end; ++step)
          EXPECT_EQ(std::exchange(times.at(pieces[i].row + step), time++), -1);
      }
      EXPECT_EQ(pieces[pack].steps, time);
      EXPECT_LE(time, recurrent::WrappedSteps(sequences, lod.NumRows(), packs));
    }
    for (const recurrent::Sequence& sequence : sequences) {
      const auto own = std::span(times).subspan(sequence.first_row, sequence.length);
      EXPECT_GE(own[0], 0);
      EXPECT_EQ(std::ranges::adjacent_find(own, std::greater_equal<>()), own.end());
    }
  }
}

TEST(FetchedRows, HaveEachVec4OfABufferOnce) {
  using namespace recurrent;
  for (const int sums : {1, 2, 3, 4}) {
    const int depth = TileDepth({.operands = 1, .sums = sums});
    const int vec4s = depth / 4;
    std::vector<int> fetches(kTileRows * vec4s);
    for (int thread = 0; thread < kStepWarps * kWarp; ++thread) {
      const FetchedRows rows(thread, depth);
      for (int r = rows.first; r < kTileRows; r += rows.stride)
        ++fetches[r * vec4s + thread % vec4s];
    }
    EXPECT_THAT(fetches, testing::Each(1)) << depth;
  }
}

}  // namespace
}  // namespace lodflow::test
