#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "compiler/loops/passes.h"
#include "framework/analysis/use_def.h"
#include "framework/lod_tensor.h"

namespace lodflow {

/// Gives a variable that the program does not have yet a name like `hint`.
VarDesc& NewVariable(ProgramDesc& program, int block, const std::string& hint);

/// How data flows around a loop, which is the operator at `index` of a block. What it says of
/// writers, readers and shapes is about the program as it was when the context was made.
class LoopContext {
 public:
  LoopContext(Loops& loops, int block, size_t index);

  /// The operator of the outer block that gives a variable the value with which it enters the loop.
  /// Null unless that is a built-in of this type, if one is named, and its own inputs still hold
  /// what it read.
  OpDesc* ReachingDefinition(const std::string& name, std::string_view type) const;
  /// Whether a variable is loop-invariant: an outer one that the loop does not write.
  bool IsInvariant(const std::string& name) const;
  /// Whether anything may see what the loop leaves in an outer variable.
  bool IsUsedLater(const std::string& name) const;
  /// Whether an operator may read a variable's source instead, without changing a gradient.
  bool CanBypass(const std::string& name) const;
  /// How many operators write a variable.
  size_t Writers(const std::string& name) const { return use_def_->Writers(name).size(); }
  /// Whether an operator reads a variable.
  bool IsRead(const std::string& name) const { return !use_def_->Readers(name).empty(); }

  VarDesc& Declaration(const std::string& name) const;
  bool IsLocal(const std::string& name) const;
  /// An abstract value for a tensor, or for an array's entries. It has rank 0 if the variable is
  /// neither.
  const LoDTensor& ShapeOf(const std::string& name) const;
  /// Whether a variable takes several types or ranks, of which its abstract value shows only one.
  bool IsMixed(const std::string& name) const { return use_def_->IsMixed(body, name); }

  /// A new variable of the loop's own block, or of the one around it.
  std::string NewInner(const std::string& hint) const;
  std::string NewOuter(const std::string& hint) const;
  /// Declares a variable that the scan sets to be like this abstract value.
  void Declare(const std::string& name, const LoDTensor& like);

  Ops& outer_ops() const { return program.blocks[parent].ops; }
  Ops& step() const { return program.blocks[body].ops; }
  /// The positions of the operators of the outer block that read a variable.
  std::vector<size_t> Readers(const std::string& name) const {
    return use_def_->ReadersIn(parent, name);
  }
  /// Whether none of its operators in [begin, end) writes a variable.
  bool IsUnchanged(const std::string& name, size_t begin, size_t end) const {
    return use_def_->IsUnchanged(name, parent, begin, end);
  }

  Loops& loops;
  ProgramDesc& program;
  const int parent;
  const size_t index;
  const int body;

 private:
  std::shared_ptr<const UseDef> use_def_;
  std::map<std::string, LoDTensor> declared_;
};

}  // namespace lodflow
