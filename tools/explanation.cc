#include "tools/explanation.h"

#include "compiler/fluid_gradients.h"
#include "compiler/loops.h"
#include "compiler/static_rnn.h"
#include "framework/blocks.h"
#include "tools/listing.h"

namespace lodflow {
namespace {

// What a run is likely to fetch: the program's own fetches, and whatever else nothing reads.
NameSet ResultsOf(const ProgramDesc& program) {
  NameSet results;
  for (const OpDesc& op : program.blocks[0].ops) {
    for (const std::string& name : AccessOf(program, op).reads) results.erase(name);
    if (op.SubBlock() || op.IsFeedOrFetch()) continue;
    for (const std::string& name : op.Writes()) results.insert(name);
  }
  for (const std::string& name : program.Fetches()) results.insert(name);
  return results;
}

}  // namespace

std::string Explanation(ProgramDesc program, bool passes) {
  const NameSet results = ResultsOf(program);
  const Names inputs = InputsOf(program);
  std::erase_if(program.blocks[0].ops, [](const OpDesc& op) { return op.IsFeedOrFetch(); });
  LowerStaticRnns(program);
  AdoptFluidGradients(program);
  MakeNamesUnique(program);

  std::string text;
  std::string last;
  const PassObserver list = [&](std::string_view pass, const ProgramDesc& changed) {
    const std::string listing = OperatorListing(changed);
    if (listing != std::exchange(last, listing)) text += Format("{}:\n{}\n", pass, listing);
  };
  if (passes) list("as written", program);
  const std::vector<LoopReport> reports =
      CompileLoops(program, results, {inputs.begin(), inputs.end()}, passes ? list : nullptr);
  for (const LoopReport& report : reports) text += Format("{}\n", report);
  return reports.empty() ? "the program has no loop\n" : text;
}

}  // namespace lodflow
