#include "tools/inspect_program/explanation.h"

#include <sstream>

#include "compiler/fluid/canonicalize.h"
#include "compiler/loops/loops.h"
#include "framework/analysis/blocks.h"
#include "tools/inspect_program/listing.h"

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

// The lines of `text` that `other` lacks, each after a mark.
std::string LinesOnlyIn(const std::string& text, const std::string& other, char mark) {
  std::string only;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (("\n" + other).find("\n" + line + "\n") == std::string::npos) only += mark + line + "\n";
  }
  return only;
}

}  // namespace

std::string Explanation(ProgramDesc program, bool passes) {
  const NameSet results = ResultsOf(program);
  const Names inputs = InputsOf(program);
  program = Canonicalize(std::move(program), OwnBackward::kAdopt);

  std::string last = OperatorListing(program);
  std::string text = passes ? Format("as written:\n{}\n", last) : "";
  const PassObserver list = [&](std::string_view pass, const ProgramDesc& changed) {
    const std::string now = OperatorListing(changed);
    const std::string before = std::exchange(last, now);
    if (now == before) return;
    text +=
        Format("{}:\n{}{}\n", pass, LinesOnlyIn(before, now, '-'), LinesOnlyIn(now, before, '+'));
  };
  const std::vector<LoopReport> reports =
      CompileLoops(program, results, {inputs.begin(), inputs.end()}, passes ? list : nullptr);
  for (const LoopReport& report : reports) text += Format("{}\n", report);
  return reports.empty() ? "the program has no loop\n" : text;
}

}  // namespace lodflow
