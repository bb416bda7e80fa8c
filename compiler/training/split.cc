#include "compiler/training/split.h"

#include "framework/analysis/blocks.h"
#include "framework/goal.h"

namespace lodflow {

std::string AppendSuspend(ProgramDesc& program, const Names& outputs) {
  std::string loss = "@LOSS@";
  Names cotangents;
  for (const std::string& output : outputs) cotangents.push_back(output + "@COTANGENT");
  program.blocks[0].ops.push_back(
      {std::string(kSuspend), {{"X", outputs}}, {{"Loss", {loss}}, {"Cotangent", cotangents}}});
  DeclareVariables(program);
  return loss;
}

}  // namespace lodflow
