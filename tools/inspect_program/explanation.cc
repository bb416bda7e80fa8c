#include "tools/inspect_program/explanation.h"

#include <optional>
#include <sstream>

#include "compiler/pipeline.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/suggestion.h"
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

std::string Explanation(const ProgramDesc& program, bool passes, const std::string& loss) {
  const NameSet results = ResultsOf(program);
  CompileRequest request = {.goal = {.fetches = {results.begin(), results.end()}}};
  if (!loss.empty()) {
    LODFLOW_CHECK(program.blocks[0].FindVar(loss), "the program has no variable '{}'{}", loss,
                  Suggestion(loss, program.blocks[0]));
    request.goal = {.fetches = {loss}, .loss = loss, .optimizer = Optimizer()};
  }
  for (const std::string& name : InputsOf(program))
    request.feeds[name] = program.blocks[0].FindVar(name)->lod_level;

  std::string text;
  std::optional<std::string> last;
  const PassObserver list = [&](std::string_view pass, const ProgramDesc& changed) {
    const std::string now = OperatorListing(changed);
    if (!last) {
      text = Format("as written:\n{}\n", now);
    } else if (now != *last) {
      text +=
          Format("{}:\n{}{}\n", pass, LinesOnlyIn(*last, now, '-'), LinesOnlyIn(now, *last, '+'));
    }
    last = now;
  };
  const std::vector<LoopReport> reports = Compile(program, request, passes ? list : nullptr).loops;
  for (const LoopReport& report : reports) text += Format("{}\n", report);
  return reports.empty() ? text + "the program has no loop\n" : text;
}

}  // namespace lodflow
