// Verifies and runs generated programs, on the plain path and the optimized one. An input is a
// Trial, and the mutator makes one from another by the changes of edits.h.
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <iostream>

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/registry.h"
#include "tests/fuzz/edits.h"
#include "tests/fuzz/samples.h"
#include "tests/fuzz/target.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

// New memory is filled with this. The two paths get different bytes, so an output that a kernel
// leaves unwritten makes them differ.
uint8_t filler = 0;

// How deep the inputs get.
struct Tally {
  ~Tally() {
    Names missed = OperatorTypes();
    const size_t all = missed.size();
    std::erase_if(missed, [&](const std::string& type) { return types.contains(type); });
    std::cerr << Format("{} trials: {} verified, {} ran. {} of {} operators ran, but not: {}\n",
                        trials, verified, ran, all - missed.size(), all, Join(missed));
  }

  int64_t trials = 0;
  int64_t verified = 0;
  int64_t ran = 0;
  NameSet types;
};

Tally& TheTally() {
  static Tally tally;
  return tally;
}

// Adds to `blocks` those of which an operator runs.
Model Watched(const ProgramDesc& program, bool optimize, std::set<int>& blocks) {
  const auto note = [&blocks](std::span<const OperatorTime> times) {
    for (const OperatorTime& time : times) {
      TheTally().types.insert(time.op->type);
      blocks.insert(time.op->origin.block);
    }
  };
  return Model(program, {.threads = 1, .optimize = optimize, .profile = note});
}

void CheckResults(const Trial& trial, const Batch& results) {
  for (const auto& [name, tensor] : results) {
    CheckWhole(tensor);
    const auto feed = trial.feeds.find(ForwardName(name).value_or(""));
    if (trial.goal != Trial::Goal::kDifferentiate || feed == trial.feeds.end()) continue;
    LODFLOW_CHECK(tensor.dims() == feed->second.dims() && tensor.dtype() == feed->second.dtype(),
                  "'{}' is {}, for a feed of {}", name, Describe(tensor), Describe(feed->second));
  }
}

// The passes rely on inference to give the most LoD levels that a value can have.
void CheckAgainstInference(const Trial& trial, const ProgramDesc& program, const Batch& results) {
  // A feed's declaration counts only if a slot reads it, and Fluid's may have the wrong depth.
  const NameSet inputs = AccessOfBlock(program, 0).reads_first;
  const auto is_input = [&](const auto& feed) { return inputs.contains(feed.first); };
  if (program.IsFluids() || !std::ranges::all_of(trial.feeds, is_input)) return;
  ShapeInference inference(program);
  inference.InferBlock(0);
  for (const std::string& name : trial.fetches) {
    const Variable& foreseen = inference.Overall(0, name);
    if (!foreseen.Holds<LoDTensor>() || ForwardName(name)) continue;
    const auto& like = foreseen.Get<LoDTensor>();
    const LoDTensor& result = results.at(name);
    // A squeeze of the rows leaves the rank to the run.
    if (result.numel() == 0 || result.dims().rank() != like.dims().rank()) continue;
    LODFLOW_CHECK(result.NumLevels() <= like.NumLevels(), "'{}' is {}, but inference gave {}", name,
                  Describe(result), Describe(like));
  }
}

double LargestOf(const Batch& batch) {
  double largest = 1;
  for (const auto& [name, tensor] : batch) {
    if (!IsFloat(tensor.dtype())) continue;
    for (const double value : ToDoubles(tensor))
      largest = std::isnan(value) ? INFINITY : std::max(largest, std::abs(value));
  }
  return largest;
}

std::string FirstDifference(const Batch& actual, const Batch& expected, double tolerance) {
  for (const auto& [name, tensor] : expected) {
    const std::string difference = Difference(actual.at(name), tensor, tolerance);
    if (!difference.empty()) return Format("'{}': {}", name, difference);
  }
  return "";
}

// Whether rounding can explain a difference: there are huge values or NaNs on the way, or the plain
// path's own results jump when the feeds move a little.
bool IsIllConditioned(const Trial& trial, const Batch& expected, double tolerance) {
  if (std::max(LargestOf(trial.feeds), LargestOf(expected)) > 1e6) return true;
  Dice dice(0);
  Trial moved = trial;
  for (int round = 0; round < 12; ++round) {
    const Model model(trial.program, {.threads = 1, .optimize = false, .check_nan = true});
    const std::optional<Batch> results = Attempt([&] { return moved.Run(model); });
    if (!results || !FirstDifference(*results, expected, tolerance / 2).empty()) return true;
    for (const auto& [name, tensor] : trial.feeds) {
      if (!IsFloat(tensor.dtype())) continue;
      std::vector<double> values = ToDoubles(tensor);
      for (double& value : values) value *= 1 + 1e-7 * static_cast<double>(dice.Between(-20, 20));
      moved.feeds[name] = FromDoubles(values, tensor.dtype(), tensor.dims(), tensor.lod());
    }
  }
  return false;
}

bool LeavesFeedsAsTheyWere(const Trial& trial, const Batch& results) {
  return std::ranges::all_of(trial.feeds, [&](const auto& feed) {
    const auto result = results.find(feed.first);
    return result == results.end() || Difference(result->second, feed.second, 0).empty();
  });
}

// The optimized path may spare a run an error, by leaving out work that nothing needs. Returns
// whether both paths ran.
bool Compare(const Trial& trial) {
  std::set<int> blocks;
  const std::optional<Model> plain = Attempt([&] { return Watched(trial.program, false, blocks); });
  if (!plain) return false;
  ++TheTally().verified;
  filler = 0;
  const std::optional<Batch> expected = Attempt([&] { return trial.Run(*plain); });
  const bool all_blocks_ran = std::ssize(trial.program.blocks) ==
                              std::ranges::count_if(blocks, [](int block) { return block >= 0; });
  if (expected && all_blocks_ran) CheckAgainstInference(trial, plain->program(), *expected);
  filler = 0x7f;
  Batch actual;
  try {
    actual = trial.Run(Watched(trial.program, true, blocks));
  } catch (const Error& error) {
    const bool at_limit = std::strstr(error.what(), "the limit of") != nullptr;
    // In a loop that reuses a name, the plain path may not see that every gradient is zero.
    const bool in_vain = std::strstr(error.what(), "nothing to train") != nullptr && expected &&
                         LeavesFeedsAsTheyWere(trial, *expected);
    LODFLOW_CHECK(!expected || at_limit || in_vain, "only the optimized path fails: {}",
                  error.what());
    return false;
  }
  CheckResults(trial, actual);
  if (!expected) return false;
  // Comparing takes memory too.
  const auto is_large = [](const auto& result) { return result.second.bytes() > 50000; };
  if (std::ranges::any_of(actual, is_large)) return true;
  // Only a step would have shown the plain path a width that nothing declares.
  const auto is_empty = [](const auto& result) { return result.second.numel() == 0; };
  if (!all_blocks_ran && std::ranges::any_of(*expected, is_empty)) return true;
  constexpr double kTolerance = 2e-3;
  const std::string difference = FirstDifference(actual, *expected, kTolerance);
  LODFLOW_CHECK(difference.empty() || IsIllConditioned(trial, *expected, kTolerance),
                "the paths differ in {}", difference);
  return true;
}

Trial AnySample(Dice& dice) {
  static const std::vector<Path> fixtures = Fixtures();
  if (dice.OneIn(60)) return FixtureTrial(dice.Among(fixtures));
  Trial trial = dice.OneIn(25) ? AnyLoop(dice) : AnyCase(dice);
  if (dice.OneIn(3)) trial.goal = Trial::Goal::kDifferentiate;
  if (dice.OneIn(5)) IsolateAGradient(trial, dice);
  return trial;
}

// The last input that ran, or that failed, spares the mutator a run to find out.
size_t last_input = 0;
bool last_ran = false;

// A trial that fails is a dead end, since few edits would repair it.
bool Runs(std::string_view input, const Trial& trial) {
  if (std::hash<std::string_view>()(input) == last_input) return last_ran;
  return Attempt([&] { return trial.Values(trial.fetches); }).has_value();
}

using Edit = void (*)(Trial&, Dice&);
constexpr Edit kEdits[] = {ChangeASize,
                           ChangeASize,
                           ChangeALoD,
                           ChangeALoD,
                           ChangeAType,
                           MisshapeAFeed,
                           MisshapeAFeed,
                           MisshapeAFeed,
                           ChangeValues,
                           ChangeValues,
                           ChangeAnAttribute,
                           ChangeAnAttribute,
                           ChangeAnAttribute,
                           ChangeAnOperator,
                           FillAnOptionalSlot,
                           Rewire,
                           Rewire,
                           ChangeADeclaration,
                           ChangeTheGoal,
                           ChangeTheGoal,
                           Enclose};
// These run the trial. So they come first, or a crash could be that of an input that is not saved.
constexpr Edit kFirstEdits[] = {Chain, Chain, MakeItAStep};

Trial Mutant(std::string_view input, Dice& dice) {
  std::optional<Trial> parent = Attempt([&] { return Trial::Parse(input); });
  // Large trials are slow, and would crowd out the others.
  const bool afresh = dice.Between(-6000, std::ssize(input)) > 0;
  if (afresh || (parent && !Runs(input, *parent))) parent.reset();
  while (true) {
    std::optional<Trial> mutant = Attempt([&] {
      Trial trial = parent ? *parent : AnySample(dice);
      (dice.OneIn(6) ? dice.Among(kFirstEdits) : dice.Among(kEdits))(trial, dice);
      while (dice.OneIn(6)) dice.Among(kEdits)(trial, dice);
      return trial;
    });
    if (mutant) return *std::move(mutant);
  }
}

}  // namespace

void Fuzz(std::string_view input) {
  const std::optional<Trial> trial = Attempt([&] { return Trial::Parse(input); });
  if (!trial) return;
  if (std::getenv("LODFLOW_FUZZ_SHOW") != nullptr) std::cerr << ToString(*trial);
  last_input = std::hash<std::string_view>()(input);
  last_ran = Compare(*trial);
  ++TheTally().trials;
  if (last_ran) ++TheTally().ran;
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds;
  for (Trial& trial : CaseTrials()) {
    if (seeds.size() % 2 == 0) trial.goal = Trial::Goal::kDifferentiate;
    seeds.push_back(trial.Serialize());
  }
  return seeds;
}

}  // namespace lodflow::test

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  using namespace lodflow::test;
  Dice dice(seed);
  const std::string input(data, data + size);
  while (true) {
    const size_t written = Deliver(Mutant(input, dice).Serialize(), {data, max_size});
    if (written > 0) return written;
  }
}

// Tensors are aligned to cache lines. The sanitizer's calloc relies on large blocks being fresh.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" void __sanitizer_malloc_hook(void* memory, size_t size) {
  if (reinterpret_cast<uintptr_t>(memory) % 64 == 0 && size <= 1 << 15)
    std::memset(memory, lodflow::test::filler, size);
}
