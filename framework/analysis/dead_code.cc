#include "framework/analysis/dead_code.h"

#include <algorithm>

#include "compiler/loops/scan.h"
#include "framework/analysis/blocks.h"

namespace lodflow {
namespace {

class Sweeper {
 public:
  Sweeper(ProgramDesc& program, NameSet roots) : program_(program), needed_(std::move(roots)) {
    for (const VarDesc& var : program.blocks[0].vars()) {
      if (var.persistable) needed_.insert(var.name);
    }
  }

  void Sweep() {
    for (size_t known = 0; std::exchange(known, needed_.size()) < needed_.size();) Mark(0);
    for (BlockDesc& block : program_.blocks) {
      std::erase_if(block.ops, [&](const OpDesc& op) { return !IsNeeded(op); });
    }
    RemoveUnusedBlocks(program_);
  }

 private:
  bool IsNeeded(const OpDesc& op) const {
    const auto needed = [&](const std::string& name) { return needed_.contains(name); };
    return std::ranges::any_of(op.Writes(), needed) || running_.contains(op.SubBlock().value_or(0));
  }

  bool Mark(int block) {
    const std::vector<OpDesc>& ops = program_.blocks[block].ops;
    bool any = false;
    std::for_each(ops.rbegin(), ops.rend(), [&](const OpDesc& op) {
      if (const auto sub = op.SubBlock(); sub && Mark(*sub)) running_.insert(*sub);
      if (!IsNeeded(op)) return;
      any = true;
      if (op.type == Scan::kType) Need(Scan::From(op).Results());
      Need(op.Reads());
    });
    return any;
  }

  // A gradient that nothing writes takes its shape from its variable.
  void Need(const Names& names) {
    for (const std::string& name : names) {
      needed_.insert(name);
      if (const auto forward = ForwardName(name)) needed_.insert(*forward);
    }
  }

  ProgramDesc& program_;
  NameSet needed_;
  std::set<int> running_;
};

}  // namespace

void RemoveDeadOperators(ProgramDesc& program, const NameSet& roots) {
  Sweeper(program, roots).Sweep();
}

}  // namespace lodflow
