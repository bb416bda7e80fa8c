#include "framework/analysis/state.h"

#include "framework/analysis/blocks.h"
#include "framework/registry.h"

namespace lodflow {

std::map<std::string, std::string> StateOf(const ProgramDesc& program, int block,
                                           const OpDesc& op) {
  std::map<std::string, std::string> state;
  const auto instance = Instantiate(op);
  for (const Schema::SlotSpec& slot : instance->schema().slots) {
    if (slot.state_of < 0 || slot.Is(kSummary)) continue;
    const std::string& name = instance->arguments()[slot.state_of].name;
    const VarDesc* var = FindVar(program, block, name);
    if (var != nullptr && var->persistable) state[slot.name] = name;
  }
  return state;
}

}  // namespace lodflow
