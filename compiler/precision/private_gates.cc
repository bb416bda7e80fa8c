#include <algorithm>

#include "compiler/precision/dense_layers.h"
#include "compiler/precision/passes.h"

namespace lodflow {

void MarkPrivateGates(ProgramDesc& program, const NameSet& kept) {
  Ops& ops = program.blocks[0].ops;
  if (std::ranges::count(ops, "gru_grad", &OpDesc::type) == 0) return;
  const ProgramDesc before = program;
  const Values values(before, kept);
  for (OpDesc& op : ops) {
    if (op.type != "gru" || op.Output("BatchGate").empty()) continue;
    const std::optional<size_t> reader = values.OnlyReader(0, op.Output("BatchGate")[0]);
    if (!reader || ops[*reader].type != "gru_grad") continue;
    op.SetAttr("private_gates", true);
    ops[*reader].SetAttr("private_gates", true);
  }
}

}  // namespace lodflow
