#include "api/model.h"

#include <algorithm>

#include "framework/backward.h"
#include "framework/blocks.h"
#include "framework/inference.h"
#include "framework/io/program_io.h"
#include "framework/registry.h"
#include "framework/verify.h"

namespace lodflow {
namespace {

std::shared_ptr<const ProgramDesc> Verified(ProgramDesc program) {
  Within(program.file, [&] { Verify(program); });
  return std::make_shared<const ProgramDesc>(std::move(program));
}

// Fluid refuses an operator that leaves out an output, even one that nothing reads. Its own
// operators, which have an `op_role`, stay as they are.
void NameOmittedOutputs(ProgramDesc& program) {
  bool named = false;
  EditEachOp(program, 0, [&](int /*block*/, OpDesc& op) {
    if (op.IsFeedOrFetch() || op.FindAttr("op_role") != nullptr) return;
    const auto instance = Instantiate(op);
    for (const Schema::SlotSpec& slot : instance->schema().slots) {
      const bool plain = slot.is_output && !slot.Is(kList | kUpdated) && slot.in_place_of < 0;
      if (!plain || !op.Output(slot.name).empty()) continue;
      op.SetOutput(slot.name, {Format("@{}@{}.{}", slot.name, op.origin.block, op.origin.index)});
      named = true;
    }
  });
  if (named) Verify(program);
}

}  // namespace

Model::Model(ProgramDesc program, const Options& options)
    : program_(Verified(std::move(program))), executor_(std::make_shared<Executor>(options)) {}

Model Model::Load(const Path& path, const Options& options) {
  const Path file = FindProgram(path);
  Model model(ReadProgram(file), options);
  model.SetParameters(ReadParametersBeside(model.program(), file));
  return model;
}

Function Model::Make(Function::Goal goal) const {
  if (goal.fetches.empty()) goal.fetches = program_->Fetches();
  Names unique;
  for (const std::string& name : goal.fetches) {
    if (std::ranges::count(unique, name) == 0) unique.push_back(name);
  }
  goal.fetches = std::move(unique);
  return {program_, executor_, std::move(goal)};
}

Function Model::Predict(const Names& fetches) const { return Make({fetches}); }

Function Model::Differentiate(const std::string& loss, const Names& fetches) const {
  LODFLOW_CHECK(!loss.empty(), "the loss has no name");
  return Make({fetches, loss});
}

Function Model::Minimize(const std::string& loss, const Optimizer& optimizer,
                         const Names& fetches) const {
  LODFLOW_CHECK(!loss.empty(), "the loss has no name");
  return Make({fetches, loss, optimizer});
}

// The startup program need not declare the parameters again.
void Model::RunStartup(ProgramDesc startup) {
  for (const VarDesc& parameter : program_->Parameters()) {
    VarDesc* declared = startup.blocks[0].FindVar(parameter.name);
    (declared != nullptr ? *declared : startup.blocks[0].AddVar(parameter)).persistable = true;
  }
  const auto verified = Verified(std::move(startup));
  Within(verified->file, [&] {
    Function(verified, executor_, {})();
    CheckParameters(Parameters());
  });
}

void Model::LoadParameters(const Path& path) {
  const Batch values = ReadParameters(*program_, path);
  LODFLOW_CHECK(!values.empty() || program_->Parameters().empty(),
                "{} holds none of the program's parameters", path);
  SetParameters(values);
}

void Model::SetParameters(const Batch& values) {
  CheckParameters(values);
  executor_->Set(values);
}

void Model::CheckParameters(const Batch& values) const {
  const std::vector<VarDesc> declared = program_->Parameters();
  for (const auto& value : values) {
    Within(Format("parameter '{}'", value.first), [&] {
      const auto var = std::ranges::find(declared, value.first, &VarDesc::name);
      LODFLOW_CHECK(var != declared.end(), "the program has no such parameter");
      CheckAgainstDeclaration(value.second, *var);
    });
  }
}

Batch Model::Parameters() const {
  Names names;
  for (const VarDesc& var : program_->Parameters()) names.push_back(var.name);
  return executor_->Get(names);
}

void Model::Save(const Path& path, Layout layout) const {
  ProgramDesc forward = *program_;
  RemoveBackward(forward);
  NameOmittedOutputs(forward);
  const Batch values = Parameters();
  const NameSet needed = AccessOfBlock(forward, 0).reads_first;
  for (const VarDesc& var : forward.Parameters()) {
    LODFLOW_CHECK(values.contains(var.name) || !needed.contains(var.name),
                  "cannot save: the parameter '{}' is not set", var.name);
  }
  WriteModel(forward, values, path, layout);
}

}  // namespace lodflow
