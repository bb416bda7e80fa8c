#include "framework/analysis/blocks.h"

#include <algorithm>
#include <map>

#include "framework/registry.h"
#include "platform/support/limits.h"

namespace lodflow {
namespace {

// The slots of `op` that have a flag. There are none if the operator is unknown.
Names SlotsWith(const OpDesc& op, SlotFlag flag, bool is_output) {
  Names names;
  if (FindOperator(op.type) == nullptr) return names;
  const auto instance = Instantiate(op);
  for (const Schema::SlotSpec& slot : instance->schema().slots) {
    if (slot.Is(flag) && slot.is_output == is_output) names.push_back(slot.name);
  }
  return names;
}

class Linker {
 public:
  explicit Linker(ProgramDesc& program) : program_(program), linked_(program.blocks.size()) {}

  void Link(int block, int parent, int depth) {
    linked_[block] = true;
    program_.blocks[block].parent = parent;
    int index = 0;
    for (OpDesc& op : program_.blocks[block].ops) {
      op.origin = {block, index++};
      const std::optional<int> sub = Within(op.Where(), [&] { return SubBlockOf(op, depth); });
      if (!sub) continue;
      LinkSteps(op, *sub);
      Link(*sub, block, depth + 1);
    }
  }

 private:
  std::optional<int> SubBlockOf(const OpDesc& op, int depth) const {
    const std::optional<int> sub = op.SubBlock();
    if (!sub) return sub;
    LODFLOW_CHECK(*sub >= 0 && *sub < std::ssize(linked_), "there is no block {}", *sub);
    LODFLOW_CHECK(!linked_[*sub], "block {} is already in use; each block can run in one place",
                  *sub);
    LODFLOW_CHECK(depth < MaxBlockDepth().value, "blocks nest deeper than {}", MaxBlockDepth());
    return sub;
  }

  void LinkSteps(OpDesc& op, int sub) {
    for (const std::string& slot : SlotsWith(op, kSteps, true)) {
      if (op.Output(slot).empty() || op.Output(slot)[0] == kEmptyName) {
        op.SetOutput(slot, {Format("@STEPS@{}", sub)});
      }
      recorders_[op.Output(slot)[0]] = sub;
    }
    for (const std::string& slot : SlotsWith(op, kSteps, false)) {
      const auto recorder = recorders_.extract(op.Input(slot)[0]);
      LODFLOW_CHECK(recorder, "{}: no earlier operator leaves its steps in '{}' for this one",
                    op.Where(), op.Input(slot)[0]);
      program_.blocks[sub].forward = recorder.mapped();
    }
  }

  ProgramDesc& program_;
  std::vector<bool> linked_;
  std::map<std::string, int> recorders_;
};

void Follow(Access& access, const Access& next) {
  for (const std::string& name : next.reads_first) {
    if (!access.writes.contains(name)) access.reads_first.insert(name);
  }
  access.reads.insert(next.reads.begin(), next.reads.end());
  access.writes.insert(next.writes.begin(), next.writes.end());
}

}  // namespace

void LinkBlocks(ProgramDesc& program) {
  LODFLOW_CHECK(!program.blocks.empty(), "the program has no blocks");
  // Whatever a block that no operator runs may claim, it is an unused child of block 0.
  for (BlockDesc& block : program.blocks) {
    block.parent = 0;
    block.forward = -1;
  }
  Linker(program).Link(0, -1, 0);
}

std::vector<int> VisibleBlocks(const ProgramDesc& program, int block) {
  std::vector<int> visible;
  for (; block >= 0; block = program.blocks[block].parent) {
    visible.push_back(block);
    if (program.blocks[block].forward >= 0) visible.push_back(program.blocks[block].forward);
  }
  return visible;
}

int OwnerOf(const ProgramDesc& program, int block, const std::string& name) {
  for (const int visible : VisibleBlocks(program, block)) {
    if (program.blocks[visible].FindVar(name) != nullptr) return visible;
  }
  return -1;
}

const VarDesc* FindVar(const ProgramDesc& program, int block, const std::string& name) {
  const int owner = OwnerOf(program, block, name);
  return owner >= 0 ? program.blocks[owner].FindVar(name) : nullptr;
}

void DeclareVariables(ProgramDesc& program) {
  Names order;
  std::map<std::string, std::vector<int>> candidates;
  ForEachOp(program, 0, [&](int block, const OpDesc& op) {
    const std::vector<int> visible = VisibleBlocks(program, block);
    for (const Names& names : {op.Reads(), op.Writes()}) {
      for (const std::string& name : names) {
        if (name.empty() || OwnerOf(program, block, name) >= 0) continue;
        const auto [entry, first_use] = candidates.emplace(name, visible);
        if (first_use) order.push_back(name);
        std::erase_if(entry->second, [&](int b) { return std::ranges::count(visible, b) == 0; });
      }
    }
  });
  for (const std::string& name : order) program.blocks[candidates[name][0]].AddVar({name});
}

void MakeNamesUnique(ProgramDesc& program) {
  NameSet taken;
  std::map<std::pair<int, std::string>, std::string> renamed;
  for (int block = 0; block < std::ssize(program.blocks); ++block) {
    for (const VarDesc& var : program.blocks[block].vars()) {
      if (taken.insert(var.name).second || var.persistable) continue;
      renamed[{block, var.name}] = Format("{}@BLOCK@{}", var.name, block);
    }
  }
  const auto rename = [&](int owner, std::string& name) {
    if (const auto found = renamed.find({owner, name}); found != renamed.end())
      name = found->second;
  };
  EditEachOp(program, 0, [&](int block, OpDesc& op) {
    if (op.SubBlock()) {
      for (const std::string& slot : SlotsWith(op, kSummary, false)) op.SetInput(slot, {});
    }
    // Passes take an operator to write what it names, which a frozen batch_norm does not either.
    for (const std::string& slot : SlotsWith(op, kSummary, true)) op.SetOutput(slot, {});
    for (std::vector<Slot>* slots : {&op.inputs, &op.outputs}) {
      for (Slot& slot : *slots) {
        for (std::string& name : slot.arguments) rename(OwnerOf(program, block, name), name);
      }
    }
  });
  for (int block = 0; block < std::ssize(program.blocks); ++block) {
    for (VarDesc& var : program.blocks[block].TakeVars()) {
      rename(block, var.name);
      // A persistable variable is the model's, wherever it is declared.
      BlockDesc& owner = program.blocks[var.persistable ? 0 : block];
      if (owner.FindVar(var.name) == nullptr) owner.AddVar(std::move(var));
    }
  }
}

void RemoveUnusedBlocks(ProgramDesc& program) {
  std::map<int, int> numbers = {{0, 0}};
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    if (op.SubBlock()) numbers[*op.SubBlock()] = 0;
  });
  if (numbers.size() == program.blocks.size()) return;
  std::deque<BlockDesc> kept;
  for (auto& [block, number] : numbers) {
    number = static_cast<int>(kept.size());
    kept.push_back(std::move(program.blocks[block]));
  }
  for (BlockDesc& block : kept) {
    if (block.parent >= 0) block.parent = numbers[block.parent];
    if (block.forward >= 0) block.forward = numbers[block.forward];
    for (OpDesc& op : block.ops) {
      if (op.SubBlock()) op.SetAttr("sub_block", Attribute::Block(numbers[*op.SubBlock()]));
    }
  }
  program.blocks = std::move(kept);
}

void RemoveUnusedVariables(ProgramDesc& program, NameSet kept) {
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    for (const Names& names : {op.Reads(), op.Writes()}) kept.insert(names.begin(), names.end());
  });
  for (BlockDesc& block : program.blocks) {
    for (VarDesc& var : block.TakeVars()) {
      if (kept.contains(var.name)) block.AddVar(std::move(var));
    }
  }
}

void ForEachOp(const ProgramDesc& program, int block,
               const std::function<void(int, const OpDesc&)>& visit) {
  for (const OpDesc& op : program.blocks[block].ops) {
    visit(block, op);
    if (const std::optional<int> sub = op.SubBlock()) ForEachOp(program, *sub, visit);
  }
}

void EditEachOp(ProgramDesc& program, int block, const std::function<void(int, OpDesc&)>& visit) {
  ForEachOp(program, block, [&](int at, const OpDesc& op) { visit(at, const_cast<OpDesc&>(op)); });
}

Access AccessOf(const ProgramDesc& program, const OpDesc& op) {
  const Names reads = op.Reads();
  Access access = {{reads.begin(), reads.end()}, {}, {reads.begin(), reads.end()}};
  if (const std::optional<int> sub = op.SubBlock()) Follow(access, AccessOfBlock(program, *sub));
  for (const std::string& name : op.Writes()) access.writes.insert(name);
  return access;
}

Access AccessOfBlock(const ProgramDesc& program, int block) {
  Access access;
  const BlockDesc& desc = program.blocks[block];
  for (const OpDesc& op : desc.ops) Follow(access, AccessOf(program, op));
  if (block == 0) return access;
  const auto is_local = [&](const std::string& name) {
    return desc.FindVar(name) || (desc.forward >= 0 && program.blocks[desc.forward].FindVar(name));
  };
  for (NameSet* names : {&access.reads, &access.writes, &access.reads_first}) {
    std::erase_if(*names, is_local);
  }
  return access;
}

bool Overwrites(const OpDesc& op, const std::string& name) {
  if (std::ranges::count(op.Writes(), name) == 0) return false;
  if (op.IsFeedOrFetch()) return true;
  const auto instance = Instantiate(op);
  return std::ranges::any_of(instance->schema().slots, [&](const Schema::SlotSpec& slot) {
    return slot.is_output && !slot.Is(kUpdated | kSummary) &&
           std::ranges::count(op.Output(slot.name), name) > 0;
  });
}

Names InputsOf(const ProgramDesc& program) {
  Names inputs = program.Feeds();
  for (const std::string& name : AccessOfBlock(program, 0).reads_first) {
    const VarDesc* var = program.blocks[0].FindVar(name);
    if (var != nullptr && var->kind == VarDesc::Kind::kTensor && !var->persistable) {
      inputs.push_back(name);
    }
  }
  return inputs;
}

}  // namespace lodflow
