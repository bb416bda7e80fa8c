#include "tools/inspect_program/explanation.h"

#include <optional>
#include <sstream>

#include "compiler/likely_request.h"
#include "tools/inspect_program/listing.h"

namespace lodflow {
namespace {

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
  CompileRequest request = LikelyRequest(program, loss.empty() ? Names() : Names{loss});
  if (!loss.empty()) request.goal = {.fetches = {loss}, .loss = loss, .optimizer = Optimizer()};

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
