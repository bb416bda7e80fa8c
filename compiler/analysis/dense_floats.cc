#include "compiler/analysis/dense_floats.h"

#include <algorithm>

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"

namespace lodflow {
namespace {

using Types = std::map<std::string, std::set<DataType>>;

// Follows a block once. A loop's later steps can have other types only if its first changes one.
void NoteTypes(const ProgramDesc& program, int block, ShapeInference& inference, Types& types) {
  const auto note = [&](const Names& names) {
    for (const std::string& name : names) {
      const Variable& value = inference.Current(block, name);
      if (value.Holds<Tensor>()) types[name].insert(value.Get<Tensor>().dtype());
      if (!value.Holds<TensorArray>()) continue;
      const LoDTensor& entry = value.Get<TensorArray>().prototype;
      if (entry.dims().rank() > 0) types[name].insert(entry.dtype());
    }
  };
  for (const OpDesc& op : program.blocks[block].ops) {
    if (op.IsFeedOrFetch()) continue;
    note(op.Reads());
    if (const std::optional<int> sub = op.SubBlock()) {
      const NameSet inputs = AccessOfBlock(program, *sub).reads_first;
      note({inputs.begin(), inputs.end()});
      ShapeInference first_step = inference;
      NoteTypes(program, *sub, first_step, types);
    }
    inference.InferOp(block, op);
    note(op.Writes());
  }
}

void AddDerived(const ProgramDesc& program, NameSet& names) {
  const auto is_among = [&](const std::string& name) { return names.contains(name); };
  for (size_t before = 0; before != names.size();) {
    before = names.size();
    ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
      if (std::ranges::none_of(op.Reads(), is_among)) return;
      for (const std::string& name : op.Writes()) names.insert(name);
    });
  }
}

}  // namespace

std::map<std::string, Dims> DenseFloats(const ProgramDesc& program) {
  ShapeInference inference(program);
  Types types;
  NoteTypes(program, 0, inference, types);
  NameSet doubtful;
  for (const auto& [name, seen] : types) {
    if (seen.size() > 1 || ForwardName(name)) doubtful.insert(name);
  }
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    if (!op.type.ends_with("_grad")) return;
    for (const std::string& name : op.Writes()) doubtful.insert(name);
  });
  AddDerived(program, doubtful);

  std::map<std::string, Dims> shapes;
  for (int block = 0; block < std::ssize(program.blocks); ++block) {
    for (const VarDesc& var : program.blocks[block].vars()) {
      if (!types.contains(var.name) || doubtful.contains(var.name)) continue;
      const Variable& value = inference.Overall(block, var.name);
      if (!value.Holds<Tensor>()) continue;
      const auto& tensor = value.Get<Tensor>();
      if (tensor.dtype() == DataType::kFloat32 || tensor.dtype() == DataType::kFloat64) {
        shapes[var.name] = tensor.dims();
      }
    }
  }
  return shapes;
}

}  // namespace lodflow
