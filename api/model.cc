#include "api/model.h"

#include <algorithm>

#include "api/distributed/distributed.h"
#include "api/loading/automatic_names.h"
#include "api/loading/optimizers_in_use.h"
#include "compiler/passes/pruning.h"
#include "compiler/training/optimizers.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/analysis/suggestion.h"
#include "framework/analysis/verify.h"
#include "framework/autodiff/backward.h"
#include "framework/io/checkpoint_io.h"
#include "framework/io/model_files.h"
#include "framework/io/program_io.h"
#include "framework/registry.h"
#include "onnx/export/export.h"
#include "onnx/import/import.h"
#include "onnx/reader.h"
#include "onnx/writer.h"
#include "platform/support/home.h"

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
    if (op.IsFeedOrFetch() || op.IsFluids()) return;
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

// A parameter that the forward program does not need may be left out.
void CheckComplete(ProgramDesc program, const Batch& values) {
  RemoveBackward(program);
  const NameSet needed = AccessOfBlock(program, 0).reads_first;
  for (const std::string& name : program.ParameterNames()) {
    LODFLOW_CHECK(values.contains(name) || !needed.contains(name), "the parameter '{}' is not set",
                  name);
  }
}

// The parameter that a persistable variable is, or that an optimizer keeps it for.
std::string OwnerOf(const std::string& name, const Names& parameters) {
  const std::optional<OptimizerState> state = OptimizerState::Named(name);
  return state && !std::ranges::binary_search(parameters, name) ? state->parameter : name;
}

// The program that was saved with the parameters at `path`, if one was.
std::optional<ProgramDesc> ProgramSavedAt(const Path& path) {
  try {
    const Path file = FindProgram(path);
    if (IsSavedProgram(file)) return ReadProgram(file);
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;  // A folder may hold only parameters.
  }
}

// A checkpoint holds its program among its tensors, since only that tells what `linear_0` is.
constexpr const char* kStoredProgram = "@PROGRAM@";

LoDTensor AsTensor(const ProgramDesc& program) {
  const std::string bytes = SerializeProgram(program);
  return LoDTensor::FromValues(std::vector<uint8_t>(bytes.begin(), bytes.end()),
                               {std::ssize(bytes)});
}

std::optional<ProgramDesc> TakeProgram(Batch& tensors) {
  const auto entry = tensors.extract(kStoredProgram);
  if (entry.empty()) return std::nullopt;
  const std::vector<uint8_t> bytes = entry.mapped().ToVector<uint8_t>();
  return ParseProgram(std::string(bytes.begin(), bytes.end()));
}

}  // namespace

Model::Model(ProgramDesc program, const Options& options)
    : program_(Verified(std::move(program))),
      executor_(std::make_shared<Executor>(options.distributed ? JoinRanks(options) : options)),
      optimizers_(std::make_shared<OptimizersInUse>()) {}

int Model::rank() const {
  return executor_->options().distributed ? ProcessGroup::Get().rank() : 0;
}

int Model::num_ranks() const {
  return executor_->options().distributed ? ProcessGroup::Get().size() : 1;
}

Model Model::Load(const Path& path, const Options& options) {
  const Path file = FindProgram(path);
  std::optional<Model> model;
  if (onnx::IsOnnxFile(file)) {
    onnx::Imported imported = onnx::Import(file);
    model.emplace(std::move(imported.program), options);
    model->executor_->Set(std::move(imported.parameters));
    return *model;
  }
  ReadOneSave(file, [&] {
    model.emplace(ReadProgram(file), options);
    model->executor_->Set(ReadParametersBeside(model->program(), file));
  });
  return *model;
}

Function Model::Make(Goal goal) const {
  if (goal.fetches.empty()) goal.fetches = program_->Fetches();
  Names unique;
  for (const std::string& name : goal.fetches) {
    if (std::ranges::count(unique, name) == 0) unique.push_back(name);
  }
  goal.fetches = std::move(unique);
  return {program_, executor_, std::move(goal)};
}

Model Model::With(ProgramDesc program) const {
  Model model = *this;
  model.program_ = std::make_shared<const ProgramDesc>(std::move(program));
  return model;
}

Function Model::Run(const Names& fetches) const { return Make({fetches}); }

Function Model::Predict(const Names& fetches) const {
  if (program_->IsFluids() || HasBackward(*program_)) return Run(fetches);
  return With(InEvalMode(*program_)).Run(fetches);
}

Function Model::Evaluate(const Names& fetches) const {
  const Names checked = Run(fetches).fetches();
  return With(EvalProgram(*program_, {}, checked)).Make({.fetches = checked, .read_only = true});
}

Function Model::Differentiate(const std::string& loss, const Names& fetches) const {
  LODFLOW_CHECK(!loss.empty(), "the loss has no name");
  return Make({fetches, loss});
}

Function Model::Minimize(const std::string& loss, const Optimizer& optimizer,
                         const Names& fetches) const {
  LODFLOW_CHECK(!loss.empty(), "the loss has no name");
  Function step = Make({fetches, loss, optimizer});
  optimizers_->Add(optimizer);
  return step;
}

Function Model::Split(const Names& fetches, const Names& wanted, bool read_only) const {
  for (const std::string& name : fetches) {
    LODFLOW_CHECK(std::ranges::count(fetches, name) == 1,
                  "'{}' is fetched twice; fetch it once, and add its cotangents", name);
  }
  return Make({.fetches = fetches, .read_only = read_only, .pull_back_to = wanted});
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
    CheckParameters(executor_->View(program_->ParameterNames()));
  });
}

Names Model::LoadParameters(const Path& path) {
  const Batch values = ReadParameters(*program_, path);
  LODFLOW_CHECK(!values.empty() || program_->Parameters().empty(),
                "{} holds none of the program's parameters", path);
  Names found;
  for (const auto& [name, value] : values) found.push_back(name);
  if (const std::optional<ProgramDesc> stored = ProgramSavedAt(path)) {
    Within(Format("cannot load the parameters of {}", path),
           [&] { CheckAutomaticNames(*program_, *stored, found); });
  }
  SetParameters(values);
  return WarnOfUnset(*program_, values, path);
}

void Model::SetState(ModelState state) { executor_->Restore(std::move(state)); }

void Model::SetParameters(Batch values) {
  CheckParameters(values);
  executor_->Set(std::move(values));
}

void Model::CheckParameters(const Batch& values) const {
  const std::vector<VarDesc> declared = program_->Parameters();
  for (const auto& value : values) {
    Within(Format("parameter '{}'", value.first), [&] {
      const auto var = std::ranges::find(declared, value.first, &VarDesc::name);
      LODFLOW_CHECK(var != declared.end(), "the program has no such parameter{}",
                    Suggestion(value.first, program_->ParameterNames()));
      CheckAgainstDeclaration(value.second, *var);
    });
  }
}

Batch Model::Parameters() const { return executor_->Get(program_->ParameterNames()); }

LoDTensor Model::Parameter(const std::string& name) const {
  const Batch values = executor_->Get({name});
  LODFLOW_CHECK(values.contains(name), "no file, startup program or feed has set a parameter '{}'",
                name);
  return values.at(name);
}

void Model::Save(const Path& path, Layout layout) const {
  ProgramDesc forward = *program_;
  RemoveBackward(forward);
  NameOmittedOutputs(forward);
  const Batch values = executor_->View(program_->ParameterNames());
  Within("cannot save", [&] { CheckComplete(forward, values); });
  WriteOnce(*executor_, [&] { WriteModel(forward, values, path, layout); });
}

void Model::Export(const Path& path, const Names& feeds, const Names& fetches,
                   Layout layout) const {
  const Model pruned = Within("cannot export", [&] {
    return With(InferenceProgram(*program_, feeds, Run(fetches).fetches()));
  });
  if (!HasExtension(path, ".onnx")) return pruned.Save(path, layout);
  const std::string bytes = Within("cannot export", [&] {
    return onnx::Serialize(onnx::Export(pruned.program(), pruned.Parameters()));
  });
  WriteOnce(*executor_, [&] { WriteFile(ExpandHome(path), bytes); });
}

void Model::SaveCheckpoint(const Path& file, const std::string& position) const {
  Checkpoint checkpoint;
  checkpoint.position = position;
  Within("cannot save a checkpoint", [&] {
    checkpoint.state = executor_->Snapshot();
    CheckComplete(*program_, checkpoint.state.tensors);
  });
  // A startup program may have left variables of its own.
  const Names parameters = program_->ParameterNames();
  std::erase_if(checkpoint.state.tensors, [&](const auto& entry) {
    return !std::ranges::binary_search(parameters, OwnerOf(entry.first, parameters));
  });
  optimizers_->Mark(checkpoint.state.tensors);
  checkpoint.state.tensors[kStoredProgram] = AsTensor(*program_);
  WriteOnce(*executor_, [&] { WriteCheckpoint(checkpoint, file); });
}

std::string Model::LoadCheckpoint(const Path& file, const CheckpointCheck& check) {
  Checkpoint checkpoint = ReadCheckpoint(file);
  Batch& tensors = checkpoint.state.tensors;
  const Names optimizers = OptimizersInUse::Unmark(tensors);
  if (check) check(checkpoint.position, optimizers);
  const std::optional<ProgramDesc> stored = Within(file.string(), [&] {
    optimizers_->CheckCanResume(optimizers);
    return TakeProgram(tensors);
  });
  const Names names = program_->ParameterNames();
  Batch parameters = tensors;
  std::erase_if(parameters, [&](const auto& entry) {
    const std::string owner = OwnerOf(entry.first, names);
    return owner != entry.first && tensors.contains(owner);
  });
  Within(Format("{} does not fit this program", file), [&] {
    CheckParameters(parameters);
    CheckComplete(*program_, parameters);
    if (stored) CheckAutomaticNames(*program_, *stored, names);
  });
  // An optimizer that had not yet begun at the checkpoint begins again.
  for (const std::string& name : executor_->Kept()) {
    const std::optional<OptimizerState> state = OptimizerState::Named(name);
    if (!state || tensors.contains(name) || !parameters.contains(state->parameter)) continue;
    const Tensor& parameter = parameters[state->parameter];
    tensors[name] =
        state->First(parameter.dtype(), parameter.dims(), optimizers_->LastOf(state->optimizer));
  }
  parameters.clear();
  executor_->Restore(std::move(checkpoint.state));
  optimizers_->Resume(optimizers);
  return std::move(checkpoint.position);
}

}  // namespace lodflow
