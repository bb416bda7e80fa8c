// How blocks nest, and which block a name belongs to.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "framework/program.h"

namespace lodflow {

/// Checks that the blocks form a tree, and fills in each one's `parent` and `forward`, each
/// operator's `origin`, and the StepScopes that a block operator leaves out.
void LinkBlocks(ProgramDesc& program);

/// The blocks whose variables `block` sees, nearest first.
std::vector<int> VisibleBlocks(const ProgramDesc& program, int block);
/// The block that declares `name`, as seen from `block`, or -1.
int OwnerOf(const ProgramDesc& program, int block, const std::string& name);
/// Null if there is no declaration.
const VarDesc* FindVar(const ProgramDesc& program, int block, const std::string& name);

/// Declares each undeclared variable in the nearest block that encloses all its uses.
void DeclareVariables(ProgramDesc& program);

/// Renames variables that hide others, so that a name means one variable in the whole program, and
/// empties the slots that only summarise a block.
void MakeNamesUnique(ProgramDesc& program);

/// Drops the blocks that no operator runs, and renumbers the others.
void RemoveUnusedBlocks(ProgramDesc& program);

/// Drops the declarations that no operator names, but for those that are `kept`.
void RemoveUnusedVariables(ProgramDesc& program, NameSet kept = {});

/// Visits the operators of a block and of those inside it, in the order in which they first run.
void ForEachOp(const ProgramDesc& program, int block,
               const std::function<void(int block, const OpDesc&)>& visit);
void EditEachOp(ProgramDesc& program, int block,
                const std::function<void(int block, OpDesc&)>& visit);

/// The variables that an operator uses, counting those from outside that its sub-block does.
struct Access {
  NameSet reads;
  NameSet writes;
  /// Those that are read before they are written.
  NameSet reads_first;
};
Access AccessOf(const ProgramDesc& program, const OpDesc& op);
Access AccessOfBlock(const ProgramDesc& program, int block);

/// Whether no earlier value of the variable survives the operator. One may survive an update, and a
/// sub-block, which need not run.
bool Overwrites(const OpDesc& op, const std::string& name);

/// What a run may need to be fed: the variables of the feed operators, then any other tensors that
/// are read before they are written and are not persistable.
Names InputsOf(const ProgramDesc& program);

}  // namespace lodflow
