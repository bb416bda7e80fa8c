#include "compiler/streaming/block_writer.h"

#include "framework/analysis/blocks.h"
#include "framework/origin.h"

namespace lodflow {

BlockWriter::BlockWriter(ProgramDesc& program)
    : program_(program), inference_(program), old_ops_(std::exchange(program.blocks[0].ops, {})) {}

NameSet BlockWriter::UsedWith(const Names& results) const {
  NameSet used(results.begin(), results.end());
  for (const OpDesc& op : old_ops_) used.merge(AccessOf(program_, op).reads);
  return used;
}

std::string BlockWriter::NewVariable(const std::string& hint) {
  std::string name;
  do {
    name = Format("{}@{}", hint.substr(0, hint.find('@')), ++variables_);
  } while (program_.FindVar(name) != nullptr);
  return program_.blocks[0].AddVar({name}).name;
}

std::string BlockWriter::NewVariable(const std::string& hint, const LoDTensor& abstract) {
  VarDesc& var = *program_.blocks[0].FindVar(NewVariable(hint));
  var = {var.name, VarDesc::Kind::kTensor, abstract.dtype(), abstract.dims(), abstract.NumLevels()};
  return var.name;
}

const LoDTensor& BlockWriter::ShapeOf(const std::string& name) {
  const Variable& value = inference_.Current(0, name);
  LODFLOW_CHECK(value.Holds<LoDTensor>(), "'{}' is {}, and no tensor", name, value.TypeName());
  return value.Get<LoDTensor>();
}

void BlockWriter::Add(OpDesc op) {
  inference_.InferOp(0, op);
  program_.blocks[0].ops.push_back(std::move(op));
}

Names BlockWriter::EmitAll(std::string_view type, std::vector<Slot> inputs,
                           OpDesc::Attributes attrs, const Names& outputs) {
  OpDesc op = {BuiltInType(type), std::move(inputs), {}, std::move(attrs)};
  op.SetAttr(kStandsFor, where_);
  const Names read = op.Reads();
  for (const std::string& slot : outputs)
    op.SetOutput(slot, {NewVariable(read.empty() ? "constant" : read[0])});
  Names results = op.Writes();
  Add(std::move(op));
  return results;
}

std::string BlockWriter::Emit(std::string_view type, std::vector<Slot> inputs,
                              OpDesc::Attributes attrs, const std::string& output) {
  return EmitAll(type, std::move(inputs), std::move(attrs), {output})[0];
}

std::string BlockWriter::Reshape(const std::string& name, const Dims& dims) {
  if (ShapeOf(name).dims() == dims) return name;
  return Emit("reshape", {{"X", {name}}}, {{"shape", SizesOf(dims)}});
}

}  // namespace lodflow
