#include "compiler/loops/ssa.h"

#include "compiler/loops/loop_context.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

NameSet NamesToChange(const ProgramDesc& program, int block) {
  NameSet seen;
  NameSet changed;
  NameSet pinned;
  for (const OpDesc& op : program.blocks[block].ops) {
    if (const auto sub = op.SubBlock()) pinned.merge(AccessOfBlock(program, *sub).writes);
    const auto instance = Instantiate(op);
    for (int i = 0; i < std::ssize(instance->arguments()); ++i) {
      const std::string& name = instance->arguments()[i].name;
      const Schema::SlotSpec& slot = instance->SlotOf(i);
      if (!slot.is_output || name.empty()) continue;
      // Only its name lets a gradient stay unset.
      if (slot.Is(kUpdated) || op.SubBlock() || ForwardName(name)) pinned.insert(name);
      if (!seen.insert(name).second || !program.blocks[block].FindVar(name)) changed.insert(name);
    }
  }
  std::erase_if(changed, [&](const std::string& name) { return pinned.contains(name); });
  return changed;
}

}  // namespace

std::map<std::string, std::string> ConvertToSsa(ProgramDesc& program, int block,
                                                const NameSet& feeds) {
  const NameSet changed = NamesToChange(program, block);
  std::map<std::string, std::string> latest;
  const auto read_latest = [&](int /*block*/, OpDesc& op) {
    for (const auto& [name, value] : latest) op.RenameInputs(name, value);
  };
  Ops& ops = program.blocks[block].ops;
  for (OpDesc& op : ops) {
    read_latest(block, op);
    if (const auto sub = op.SubBlock()) EditEachOp(program, *sub, read_latest);
    for (Slot& slot : op.outputs) {
      for (std::string& name : slot.arguments) {
        if (!changed.contains(name)) continue;
        const VarDesc& whole = *FindVar(program, block, name);
        VarDesc& value = NewVariable(program, block, name);
        // On an input or a parameter, the flag is only about the first value.
        value.stop_gradient = whole.stop_gradient && !whole.persistable && !feeds.contains(name);
        name = latest[name] = value.name;
      }
    }
  }
  std::erase_if(latest,
                [&](const auto& entry) { return program.blocks[block].FindVar(entry.first); });
  for (const auto& [name, value] : latest) {
    const auto writer = std::ranges::find_if(ops, [&last = value](const OpDesc& op) {
      return std::ranges::count(op.Writes(), last) > 0;
    });
    OpDesc assign = AssignOp(value, name);
    assign.origin = writer->origin;
    ops.push_back(assign);
  }
  return latest;
}

}  // namespace lodflow
