#include "framework/analysis/dead_code.h"

#include "framework/registry.h"

namespace lodflow {
namespace {

// A block that hands values to the operator that runs it ends with a terminator, as in MLIR: an
// internal operator that reads those values and has no outputs.
bool EndsWithTerminator(const BlockDesc& block) {
  return !block.ops.empty() && block.ops.back().outputs.empty() &&
         IsInternal(block.ops.back().type);
}

}  // namespace

LiveOperators::LiveOperators(const UseDef& use_def, const NameSet& roots, Keep keep)
    : use_def_(use_def), keep_(keep) {
  const size_t end = keep == Keep::kAllWriters ? 0 : use_def.program().blocks[0].ops.size();
  for (const std::string& name : roots) Need(name, end);
  while (!worklist_.empty()) {
    const Use use = std::move(worklist_.back());
    worklist_.pop_back();
    MarkWriters(use);
  }
}

bool LiveOperators::Needs(const std::string& name) const {
  const auto first = uses_.lower_bound({name, 0});
  return first != uses_.end() && first->first == name;
}

void LiveOperators::Need(const std::string& name, size_t before) {
  if (uses_.emplace(name, before).second) worklist_.emplace_back(name, before);
}

void LiveOperators::MarkWriters(const Use& use) {
  const auto& [name, before] = use;
  if (keep_ == Keep::kAllWriters) {
    for (const OpPosition writer : use_def_.Writers(name)) Mark(writer);
  } else if (const std::optional<size_t> last = use_def_.ReachingDefinition(name, {0, before})) {
    Mark({0, *last});
    if (use_def_.IsUnchanged(name, 0, 0, *last)) return;
    if (!Overwrites(use_def_.OpAt({0, *last}), name)) Need(name, *last);
  }
}

void LiveOperators::Mark(OpPosition at) {
  if (!live_.insert(at).second) return;
  if (keep_ == Keep::kReachingDefinitions) {
    for (const std::string& name : use_def_.AccessAt(at).reads) Need(name, at.index);
    return;
  }
  const OpDesc& op = use_def_.OpAt(at);
  for (const std::string& name : op.Reads()) {
    Need(name, 0);
    // A gradient that nothing writes takes its shape from its variable.
    if (const auto forward = ForwardName(name)) Need(*forward, 0);
  }
  if (const std::optional<OpPosition> runner = use_def_.RunnerOf(at.block)) Mark(*runner);
  if (const std::optional<int> sub = op.SubBlock()) {
    const BlockDesc& block = use_def_.program().blocks[*sub];
    if (EndsWithTerminator(block)) Mark({*sub, block.ops.size() - 1});
  }
}

void LiveOperators::Sweep(ProgramDesc& program, int block) const {
  Ops& ops = program.blocks[block].ops;
  size_t index = 0;
  for (OpDesc& op : std::exchange(ops, {})) {
    if (!Contains({block, index++})) continue;
    if (op.SubBlock() && keep_ == Keep::kAllWriters) Sweep(program, *op.SubBlock());
    ops.push_back(std::move(op));
  }
}

void RemoveDeadOperators(ProgramDesc& program, const NameSet& roots) {
  NameSet lasting = roots;
  for (const VarDesc& var : program.blocks[0].vars()) {
    if (var.persistable) lasting.insert(var.name);
  }
  const UseDef use_def(program);
  LiveOperators(use_def, lasting).Sweep(program);
  RemoveUnusedBlocks(program);
}

}  // namespace lodflow
