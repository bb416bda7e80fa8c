#include "compiler/likely_request.h"

#include "framework/analysis/blocks.h"
#include "framework/analysis/suggestion.h"

namespace lodflow {
namespace {

Names LikelyFetches(const ProgramDesc& program) {
  NameSet results;
  for (const OpDesc& op : program.blocks[0].ops) {
    for (const std::string& name : AccessOf(program, op).reads) results.erase(name);
    if (op.SubBlock() || op.IsFeedOrFetch()) continue;
    for (const std::string& name : op.Writes()) results.insert(name);
  }
  for (const std::string& name : program.Fetches()) results.insert(name);
  return {results.begin(), results.end()};
}

}  // namespace

CompileRequest LikelyRequest(const ProgramDesc& program, const Names& fetches) {
  for (const std::string& name : fetches) {
    LODFLOW_CHECK(program.blocks[0].FindVar(name), "the program has no variable '{}'{}", name,
                  Suggestion(name, program.blocks[0]));
  }
  CompileRequest request = {
      .goal = {.fetches = fetches.empty() ? LikelyFetches(program) : fetches}};
  for (const std::string& name : InputsOf(program))
    request.feeds[name] = program.blocks[0].FindVar(name)->lod_level;
  return request;
}

}  // namespace lodflow
