#include "compiler/loops/loop_context.h"

#include <algorithm>

#include "compiler/loops/scan.h"
#include "framework/analysis/inference.h"
#include "framework/built_in.h"

namespace lodflow {

VarDesc& NewVariable(ProgramDesc& program, int block, const std::string& hint) {
  const std::string stem = hint.substr(0, hint.find('@'));
  for (int number = 1;; ++number) {
    const std::string name = Format("{}@{}", stem, number);
    const auto declares = [&](const BlockDesc& other) { return other.FindVar(name) != nullptr; };
    if (std::ranges::none_of(program.blocks, declares)) return program.blocks[block].AddVar({name});
  }
}

LoopContext::LoopContext(Loops& loops, int block, size_t index)
    : loops(loops),
      program(loops.program),
      parent(block),
      index(index),
      body(outer_ops()[index].SubBlock().value()) {
  for (const OpDesc& op : outer_ops()) accesses_.push_back(AccessOf(program, op));
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    for (const std::string& name : op.Writes()) ++writers_[name];
    for (const std::string& name : op.Reads()) read_.insert(name);
    if (op.type != Scan::kType) return;
    for (const std::string& name : Scan::From(op).Results()) read_.insert(name);
  });
  ShapeInference inference(program);
  inference.InferBlock(0);
  for (const int visible : VisibleBlocks(program, body)) {
    for (const VarDesc& var : program.blocks[visible].vars()) {
      const Variable& value = inference.Overall(visible, var.name);
      if (value.Holds<LoDTensor>()) shapes_[var.name] = value.Get<LoDTensor>();
      if (value.Holds<TensorArray>()) shapes_[var.name] = value.Get<TensorArray>().prototype;
      if (inference.IsMixed(visible, var.name)) mixed_.insert(var.name);
    }
  }
}

OpDesc* LoopContext::Maker(const std::string& name, std::string_view type) const {
  for (size_t i = index; i-- > 0;) {
    if (!accesses_[i].writes.contains(name)) continue;
    OpDesc& op = outer_ops()[i];
    const auto lasts = [&](const std::string& input) { return IsUnchanged(input, i, index); };
    return op.type == type && IsBuiltIn(type) && std::ranges::all_of(op.Reads(), lasts) ? &op
                                                                                        : nullptr;
  }
  return nullptr;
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

int LoopContext::Writers(const std::string& name) const {
  const auto found = writers_.find(name);
  return found != writers_.end() ? found->second : 0;
}

VarDesc& LoopContext::Declaration(const std::string& name) const {
  return *program.blocks[OwnerOf(program, body, name)].FindVar(name);
}

bool LoopContext::IsLocal(const std::string& name) const {
  return program.blocks[body].FindVar(name) != nullptr;
}

const LoDTensor& LoopContext::ShapeOf(const std::string& name) const {
  static const LoDTensor none;
  const auto found = shapes_.find(name);
  return found != shapes_.end() ? found->second : none;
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
  shapes_[name] = like;
}

std::vector<size_t> LoopContext::Readers(const std::string& name) const {
  std::vector<size_t> readers;
  for (size_t i = 0; i < accesses_.size(); ++i) {
    if (accesses_[i].reads.contains(name)) readers.push_back(i);
  }
  return readers;
}

bool LoopContext::IsUnchanged(const std::string& name, size_t begin, size_t end) const {
  return std::none_of(accesses_.begin() + begin, accesses_.begin() + end,
                      [&](const Access& access) { return access.writes.contains(name); });
}

}  // namespace lodflow
