#include "api/builder.h"

#include <algorithm>

#include "framework/analysis/blocks.h"
#include "framework/analysis/state.h"
#include "framework/registry.h"

namespace lodflow {

Initializer Constant(double value) { return {"fill_constant", {{"value", value}}}; }

Initializer Uniform(double limit) { return {"uniform_random", {{"min", -limit}, {"max", limit}}}; }

Initializer Gaussian(double deviation) { return {"gaussian_random", {{"std", deviation}}}; }

Builder::Builder(ProgramDesc program, ProgramDesc startup)
    : program_(std::move(program)), startup_(std::move(startup)) {
  inference_.InferBlock(0);
  for (const BlockDesc& block : program_.blocks)
    next_name_ += static_cast<int>(block.vars().size());
}

Var Builder::Input(const std::string& name, const Dims& dims, int lod_level, DataType dtype) {
  Declare({name, VarDesc::Kind::kTensor, dtype, dims, lod_level}, 0);
  Insert({"feed", {}, {{"Out", {name}}}}, 0,
         std::ranges::count(program_.blocks[0].ops, "feed", &OpDesc::type));
  return name;
}

Var Builder::Parameter(const std::string& name, const Dims& dims, const Initializer& initializer,
                       DataType dtype) {
  const VarDesc var = {.name = name,
                       .kind = VarDesc::Kind::kTensor,
                       .dtype = dtype,
                       .dims = dims,
                       .persistable = true};
  OpDesc op = {initializer.type, {}, {{"Out", {name}}}, initializer.attrs};
  op.SetAttr("shape", std::vector<int64_t>(dims.begin(), dims.end()));
  op.SetAttr("dtype", dtype);
  ShapeInference(startup_).InferOp(0, op);
  Declare(var, 0);
  startup_.blocks[0].AddVar(var);
  startup_.blocks[0].ops.push_back(std::move(op));
  return name;
}

Var Builder::Local(const std::string& hint) {
  return Declare({Format("{}_{}.tmp", hint, next_name_++)}, block_).name;
}

void Builder::StopGradient(const Var& variable) {
  const int owner = OwnerOf(program_, block_, variable);
  LODFLOW_CHECK(owner >= 0, "there is no variable '{}' here", variable);
  program_.blocks[owner].FindVar(variable)->stop_gradient = true;
}

void Builder::Fetch(const Var& variable) {
  LODFLOW_CHECK(program_.blocks[0].FindVar(variable), "cannot fetch '{}': it is not in block 0",
                variable);
  Insert({"fetch", {{"X", {variable}}}}, 0, std::ssize(program_.blocks[0].ops));
}

LoDTensor Builder::ShapeOf(const Var& variable) {
  return Within(Format("'{}'", variable),
                [&] { return inference_.Current(block_, variable).Get<LoDTensor>(); });
}

Var Builder::Op(const std::string& type, const Arguments& inputs, const OpDesc::Attributes& attrs) {
  const Schema schema = OperatorInfo(type).schema();
  Arguments outputs;
  std::optional<size_t> result;
  for (const Schema::SlotSpec& slot : schema.slots) {
    if (!slot.is_output) continue;
    LODFLOW_CHECK(!slot.Is(kList), "{} has a list of outputs; name them, with Write", type);
    outputs.emplace_back(slot.name, Local(type));
    if (!result && !slot.Is(kOptional)) result = outputs.size() - 1;
  }
  OpDesc op = {type, {inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()}, attrs};
  for (const auto& [slot, parameter] : StateOf(program_, block_, op))
    op.SetOutput(slot, {parameter});
  Var main = op.outputs.at(result.value_or(0)).arguments[0];
  Append(std::move(op));
  return main;
}

void Builder::Write(const std::string& type, const Arguments& inputs, const Arguments& outputs,
                    const OpDesc::Attributes& attrs) {
  Append({type, {inputs.begin(), inputs.end()}, {outputs.begin(), outputs.end()}, attrs});
}

void Builder::While(const Var& condition, const std::function<void()>& body) {
  Write("while", {{"Condition", condition}}, {{"StepScopes", Local("steps")}},
        {{"sub_block", Block(body)}});
}

void Builder::If(const Var& condition, const std::function<void()>& body) {
  Write("conditional_block", {{"Cond", condition}}, {{"Scope", Local("steps")}},
        {{"sub_block", Block(body)}, {"is_scalar_condition", true}});
}

void Builder::Outside(const std::function<void()>& add) {
  LODFLOW_CHECK(block_ > 0, "there is nothing outside block 0");
  In(program_.blocks[block_].parent, add);
}

VarDesc& Builder::Declare(VarDesc var, int block) {
  AbstractValue(var);
  return program_.blocks[block].AddVar(std::move(var));
}

void Builder::Append(OpDesc op) {
  for (const std::string& name : op.Writes()) {
    if (OwnerOf(program_, block_, name) < 0) Declare({name}, block_);
  }
  inference_.InferOp(block_, op);
  Insert(std::move(op), block_, std::ssize(program_.blocks[block_].ops));
}

void Builder::Insert(OpDesc op, int block, int64_t index) {
  Ops& ops = program_.blocks[block].ops;
  ops.insert(ops.begin() + index, std::move(op));
  if (observer_) observer_(block, static_cast<int>(index));
}

Attribute Builder::Block(const std::function<void()>& body) {
  const int block = static_cast<int>(program_.blocks.size());
  program_.blocks.emplace_back().parent = block_;
  In(block, body);
  inference_.Widen(block_, AccessOfBlock(program_, block).writes);
  return Attribute::Block(block);
}

void Builder::In(int block, const std::function<void()>& add) {
  const int previous = std::exchange(block_, block);
  try {
    add();
  } catch (...) {
    block_ = previous;
    throw;
  }
  block_ = previous;
}

}  // namespace lodflow
