#include "compiler/fluid/canonicalize.h"

#include <algorithm>

#include "compiler/fluid/fluid_gradients.h"
#include "compiler/fluid/static_rnn.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/dead_code.h"
#include "framework/analysis/suggestion.h"
#include "framework/autodiff/backward.h"
#include "framework/origin.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

enum class Fate { kMayBeRead, kOverwritten, kMayLast };

// Of the value that a variable has when a block starts. A block inside it may not run at all.
Fate FateOf(const std::string& name, const ProgramDesc& program, int block) {
  for (const OpDesc& op : program.blocks[block].ops) {
    const std::optional<int> sub = op.SubBlock();
    if (std::ranges::count(op.Reads(), name) > 0 ||
        (sub && FateOf(name, program, *sub) == Fate::kMayBeRead)) {
      return Fate::kMayBeRead;
    }
    if (Overwrites(op, name)) return Fate::kOverwritten;
  }
  return Fate::kMayLast;
}

// Nothing has verified the operators of a block that never runs. Its parameters still count.
void EmptyUnusedBlocks(ProgramDesc& program) {
  std::set<int> used = {0};
  ForEachOp(program, 0, [&](int block, const OpDesc& /*op*/) { used.insert(block); });
  for (int block = 1; block < std::ssize(program.blocks); ++block) {
    if (!used.contains(block)) program.blocks[block].ops.clear();
  }
}

// After this, no pass can take a plug-in's operator for the built-in one of the same name.
void QualifyNamesakes(ProgramDesc& program) {
  EditEachOp(program, 0, [](int /*block*/, OpDesc& op) {
    const std::string type = UserType(op.type);
    if (type == op.type) return;
    op.SetAttr(kStandsFor, op.Where());
    op.type = type;
  });
}

}  // namespace

ProgramDesc Canonicalize(ProgramDesc program, OwnBackward backward) {
  program.was_fluids = program.IsFluids();
  EmptyUnusedBlocks(program);
  std::erase_if(program.blocks[0].ops, [](const OpDesc& op) { return op.IsFeedOrFetch(); });
  QualifyNamesakes(program);
  LowerStaticRnns(program);
  backward == OwnBackward::kAdopt ? AdoptFluidGradients(program) : RemoveBackward(program);
  MakeNamesUnique(program);
  return program;
}

void CheckFeeds(const ProgramDesc& working, const Names& feeds, const NameSet& results) {
  for (const std::string& name : feeds) {
    const VarDesc* var = working.blocks[0].FindVar(name);
    // Backward has its own check of gradients, which it has yet to declare.
    if (var != nullptr ? var->persistable : ForwardName(name).has_value()) continue;
    for (int block = 1; var == nullptr && block < std::ssize(working.blocks); ++block) {
      LODFLOW_CHECK(!working.blocks[block].FindVar(name),
                    "cannot feed '{}': it is local to block {}", name, block);
    }
    LODFLOW_CHECK(var != nullptr, "cannot feed '{}': the program has no such variable{}", name,
                  Suggestion(name, working.blocks[0]));
    const Fate fate = FateOf(name, working, 0);
    if (fate == Fate::kMayBeRead || (fate == Fate::kMayLast && results.contains(name))) continue;
    ProgramDesc needed = working;
    RemoveDeadOperators(needed, results);
    LODFLOW_CHECK(!AccessOfBlock(needed, 0).writes.contains(name),
                  "cannot feed '{}': the program computes it", name);
  }
}

}  // namespace lodflow
