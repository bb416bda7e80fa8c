#include "framework/autodiff/saved_values.h"

#include <map>

#include "framework/analysis/blocks.h"
#include "framework/analysis/dead_code.h"
#include "framework/gradient.h"

namespace lodflow {

SavedValues::SavedValues(ProgramDesc& program, NameSet used) : program_(program) {
  ForEachOp(program, 0, [&](int block, const OpDesc& op) {
    for (const std::string& name : op.Reads()) used.insert(name);
    for (const std::string& name : op.Writes()) {
      const bool used_before = !used.insert(name).second;
      if (used_before || program.blocks[block].FindVar(name) == nullptr) overwritten_.insert(name);
    }
  });
}

Ops SavedValues::Insert(int block) {
  Ops values = std::exchange(program_.blocks[block].ops, {});
  Ops& ops = program_.blocks[block].ops;
  std::map<std::string, std::string> latest;
  const auto save = [&](std::vector<Slot>& slots) {
    for (Slot& slot : slots) {
      for (std::string& name : slot.arguments) {
        if (!overwritten_.contains(name)) continue;
        if (!latest.contains(name)) ops.push_back(AssignOp(name, latest[name] = NewName(name)));
        name = latest[name];
      }
    }
  };
  for (OpDesc& op : values) {
    const OpDesc original = op;
    save(op.inputs);
    ops.push_back(original);
    for (const std::string& name : AccessOf(program_, original).writes) latest.erase(name);
    save(op.outputs);
  }
  return values;
}

std::string SavedValues::InitialValue(const std::string& name) {
  if (!overwritten_.contains(name)) return name;
  Ops& ops = program_.blocks[0].ops;
  return ops.insert(ops.begin(), AssignOp(name, NewName(name)))->Writes()[0];
}

void SavedValues::RemoveUnread() {
  if (saved_.empty()) return;
  NameSet roots;
  ForEachOp(program_, 0, [&](int /*block*/, const OpDesc& op) {
    for (const std::string& name : op.Writes()) {
      if (!saved_.contains(name)) roots.insert(name);
    }
  });
  const UseDef use_def(program_);
  LiveOperators(use_def, roots).Sweep(program_);
}

std::string SavedValues::NewName(const std::string& name) {
  return *saved_.insert(Format("{}@SAVED@{}", name, saved_.size())).first;
}

}  // namespace lodflow
