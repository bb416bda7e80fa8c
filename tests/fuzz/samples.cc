#include "tests/fuzz/samples.h"

#include "framework/io/json.h"
#include "tests/cases/case.h"
#include "tests/support/gradients.h"
#include "tests/support/random_loop.h"

namespace lodflow::test {
namespace {

const Cases& EveryCase() {
  static Cases cases;
  if (!cases.empty()) return cases;
  for (const Family family : Families()) std::ranges::move(family(), std::back_inserter(cases));
  return cases;
}

// A weight is declared with all its sizes, which tells Refit that it does not follow the batch.
void DeclareAsWeight(Trial& trial, const std::string& name) {
  trial.program.blocks[0].FindVar(name)->dims = trial.feeds.at(name).dims();
}

Trial TrialOf(const Case& c) {
  Trial trial = {Script(c.script, c.feeds), c.feeds, NamesOf(c.expected)};
  for (const auto& [name, tensor] : c.feeds) {
    if (c.sequences && tensor.lod().empty() && std::ranges::count(c.per_sequence, name) == 0)
      DeclareAsWeight(trial, name);
  }
  return trial;
}

}  // namespace

std::vector<Trial> CaseTrials() {
  std::vector<Trial> trials;
  std::ranges::transform(EveryCase(), std::back_inserter(trials), TrialOf);
  return trials;
}

Trial AnyCase(Dice& dice) {
  return TrialOf(EveryCase()[dice.Between(0, std::ssize(EveryCase()) - 1)]);
}

Trial AnyLoop(Dice& dice) {
  const LoopProgram loop = RandomLoop(dice.Between(0, 1 << 30));
  const Batch& feeds = loop.batches[0];
  Trial trial = {Script(loop.script, feeds), feeds, loop.outputs};
  for (const auto& [name, tensor] : feeds) {
    if (tensor.lod().empty() && tensor.dims() == loop.batches[1].at(name).dims())
      DeclareAsWeight(trial, name);
  }
  return trial;
}

std::vector<Path> Fixtures() {
  const std::filesystem::directory_iterator entries("tests/fluid/fixtures");
  std::vector<Path> folders(begin(entries), end(entries));
  std::ranges::sort(folders);
  return folders;
}

Trial FixtureTrial(const Path& folder) {
  const Model model = Model::Load(folder, {.threads = 1});
  const auto first_line = [&](const char* file) {
    const std::string lines = ReadFile(folder / file);
    return ParseBatch(lines.substr(0, lines.find('\n')), model.program().blocks[0]);
  };
  Trial trial = {model.program(), first_line("feed.jsonl"), NamesOf(first_line("expected.jsonl"))};
  trial.feeds.merge(model.Parameters());
  return trial;
}

}  // namespace lodflow::test
