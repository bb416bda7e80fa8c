#include "compiler/likely_request.h"

#include "framework/analysis/blocks.h"
#include "framework/analysis/suggestion.h"
#include "framework/origin.h"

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
  bool fixed = IsImported(program);
  for (const std::string& name : InputsOf(program)) {
    const VarDesc& var = *program.blocks[0].FindVar(name);
    request.feeds[name] = var.lod_level;
    fixed &= var.dims.Product() != kUnknown;
    if (fixed) request.fixed_feeds[name] = LoDTensor(Tensor(var.dtype, var.dims));
  }
  if (!fixed) request.fixed_feeds.clear();
  request.on_host = true;
  return request;
}

}  // namespace lodflow
