#include "compiler/loops/loop_context.h"

#include <algorithm>

namespace lodflow {

VarDesc& NewVariable(ProgramDesc& program, int block, const std::string& hint) {
  const std::string stem = hint.substr(0, hint.find('@'));
  for (int number = 1;; ++number) {
    const std::string name = Format("{}@{}", stem, number);
    if (program.FindVar(name) == nullptr) return program.blocks[block].AddVar({name});
  }
}

LoopContext::LoopContext(Loops& loops, int block, size_t index)
    : loops(loops),
      program(loops.program),
      parent(block),
      index(index),
      body(outer_ops()[index].SubBlock().value()),
      use_def_(loops.analyses.For(program)) {}

OpDesc* LoopContext::ReachingDefinition(const std::string& name, std::string_view type) const {
  const std::optional<size_t> at = use_def_->ReachingDefinition(name, {parent, index});
  if (!at) return nullptr;
  OpDesc& op = outer_ops()[*at];
  const auto lasts = [&](const std::string& input) { return IsUnchanged(input, *at, index); };
  return (type.empty() || op.type == type) && std::ranges::all_of(op.Reads(), lasts) ? &op
                                                                                     : nullptr;
}

bool LoopContext::IsInvariant(const std::string& name) const {
  return !IsLocal(name) && IsUnchanged(name, index, index + 1);
}

bool LoopContext::IsUsedLater(const std::string& name) const {
  const std::vector<size_t> readers = Readers(name);
  return loops.kept.contains(name) || Declaration(name).persistable ||
         OwnerOf(program, parent, name) != parent || (!readers.empty() && readers.back() > index);
}

bool LoopContext::CanBypass(const std::string& name) const {
  const bool stops = Declaration(name).stop_gradient && IsFloat(ShapeOf(name).dtype());
  return !stops && !loops.kept.contains(name) && !Declaration(name).persistable;
}

VarDesc& LoopContext::Declaration(const std::string& name) const {
  return *program.blocks[OwnerOf(program, body, name)].FindVar(name);
}

bool LoopContext::IsLocal(const std::string& name) const {
  return program.blocks[body].FindVar(name) != nullptr;
}

const LoDTensor& LoopContext::ShapeOf(const std::string& name) const {
  static const LoDTensor none;
  if (const auto found = declared_.find(name); found != declared_.end()) return found->second;
  const Variable& value = use_def_->ValueOf(body, name);
  if (value.Holds<TensorArray>()) return value.Get<TensorArray>().prototype;
  return value.Holds<LoDTensor>() ? value.Get<LoDTensor>() : none;
}

std::string LoopContext::NewInner(const std::string& hint) const {
  return NewVariable(program, body, hint).name;
}

std::string LoopContext::NewOuter(const std::string& hint) const {
  return NewVariable(program, parent, hint).name;
}

void LoopContext::Declare(const std::string& name, const LoDTensor& like) {
  VarDesc& var = Declaration(name);
  var.kind = VarDesc::Kind::kTensor;
  var.dtype = like.dtype();
  var.dims = like.dims();
  var.lod_level = like.NumLevels();
  declared_[name] = like;
}

}  // namespace lodflow
