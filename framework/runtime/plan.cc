#include "framework/runtime/plan.h"

#include <algorithm>
#include <map>

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/analysis/suggestion.h"
#include "framework/goal.h"
#include "framework/runtime/liveness.h"
#include "framework/runtime/shared_launch.h"

namespace lodflow {
namespace {

bool HasOpenWidth(const Variable& initial) {
  if (!initial.IsSet()) return false;
  const Dims& dims = initial.Get<TensorArray>().prototype.dims();
  return dims.Product(1, dims.rank()) == kUnknown;
}

template <class Alike>
void FormGroups(std::vector<Instruction>& instructions, const Alike& alike) {
  for (int64_t i = std::ssize(instructions) - 1; i > 0; --i) {
    if (alike(instructions[i - 1], instructions[i]))
      instructions[i - 1].group += instructions[i].group;
  }
}

bool ShareLaunch(const Instruction& a, const Instruction& b) {
  return a.info == b.info && IsInternal(a.desc.type) && a.desc.FindAttr(kSharesLaunch) != nullptr &&
         b.desc.FindAttr(kSharesLaunch) != nullptr;
}

// A plug-in's optimizer may rely on the order of its calls of the device.
bool AreBuiltIn(const Instruction& a, const Instruction& b) {
  return a.info->built_in && b.info->built_in;
}

class Planner {
 public:
  Planner(const ProgramDesc& program, const PlanRequest& request)
      : program_(program), request_(request), inference_(program) {}

  Plan Make() {
    inference_.InferBlock(0);
    NumberVariables();
    plan_.any_lod = program_.IsFluids();
    for (const std::string& name : request_.feeds) plan_.feeds.push_back(Exposed(name, "feed"));
    for (const std::string& name : request_.fetches) AddFetch(name);
    plan_.blocks.resize(program_.blocks.size());
    AddInstructions(0);
    if (request_.optimize && request_.in_place) DeferUpdates();
    ApplyLiveness(plan_, request_.optimize);
    for (BlockPlan& block : plan_.blocks) {
      for (Instruction& instruction : block.instructions) Finish(instruction);
    }
    for (Instruction& instruction : plan_.updates) Finish(instruction);
    if (request_.cuda && request_.optimize) {
      FormGroups(plan_.blocks[0].instructions, ShareLaunch);
      FormGroups(plan_.updates, AreBuiltIn);
    }
    for (size_t i = 0; i < plan_.blocks[0].instructions.size(); ++i) {
      if (plan_.blocks[0].instructions[i].desc.type == kSuspend) plan_.suspend_at = i;
    }
    CheckInputs();
    if (std::ranges::any_of(plan_.variables, HasOpenWidth, &Plan::Var::initial)) {
      plan_.program = std::make_unique<ProgramDesc>(program_);
    }
    return std::move(plan_);
  }

 private:
  void NumberVariables() {
    for (int block = 0; block < std::ssize(program_.blocks); ++block) {
      for (const VarDesc& var : program_.blocks[block].vars()) {
        numbers_[var.name] = static_cast<int>(plan_.variables.size());
        const Variable& value = inference_.Overall(block, var.name);
        plan_.variables.push_back({var, block, value.Holds<TensorArray>() ? value : Variable()});
      }
    }
  }

  int Exposed(const std::string& name, std::string_view use) {
    const auto found = numbers_.find(name);
    LODFLOW_CHECK(found != numbers_.end(), "cannot {} '{}': the program has no such variable{}",
                  use, name, Suggestion(name, program_.blocks[0]));
    const int owner = plan_.variables[found->second].owner;
    LODFLOW_CHECK(owner == 0, "cannot {} '{}': it is local to block {}", use, name, owner);
    return found->second;
  }

  void AddFetch(const std::string& name) {
    plan_.fetches.push_back(Exposed(name, "fetch"));
    const Variable& value = inference_.Overall(0, name);
    LODFLOW_CHECK(!value.IsSet() || value.Holds<Tensor>(),
                  "cannot fetch '{}': it is {}, and only tensors can be fetched", name,
                  value.TypeName());
  }

  void AddInstructions(int block) {
    BlockPlan& planned = plan_.blocks[block];
    planned.forward = program_.blocks[block].forward;
    planned.writes.resize(plan_.variables.size());
    for (const std::string& name : AccessOfBlock(program_, block).writes) {
      planned.writes[numbers_.at(name)] = true;
    }
    for (const OpDesc& desc : program_.blocks[block].ops) {
      Instruction instruction = {desc, &OperatorInfo(desc.type), Instantiate(desc)};
      for (const Operator::Argument& argument : instruction.op->arguments()) {
        instruction.arguments.push_back(argument.name.empty() ? -1 : numbers_.at(argument.name));
      }
      instruction.block = desc.SubBlock().value_or(-1);
      if (instruction.block >= 0) AddInstructions(instruction.block);
      planned.instructions.push_back(std::move(instruction));
    }
  }

  bool UpdatesInPlace(const Instruction& instruction, int argument) const {
    const int input = instruction.op->SlotOf(argument).in_place_of;
    const int variable = instruction.arguments[argument];
    return input >= 0 && variable == instruction.arguments[input] &&
           plan_.variables[variable].desc.persistable;
  }

  // An instruction can wait until the end if it only updates parameters in place, and no later
  // instruction would see the difference. So those that wait do not depend on each other.
  void DeferUpdates() {
    std::vector<Instruction>& instructions = plan_.blocks[0].instructions;
    NameSet used_later;
    NameSet written_later;
    for (auto instruction = instructions.end(); instruction != instructions.begin();) {
      if ((--instruction)->desc.type == kSuspend)
        return;  // The forward part commits at its own end.
      const Access access = AccessOf(program_, instruction->desc);
      bool defer = instruction->info->has_kernel && !access.writes.empty();
      for (int i = 0; i < std::ssize(instruction->arguments); ++i) {
        if (instruction->op->SlotOf(i).is_output && instruction->arguments[i] >= 0) {
          defer &= UpdatesInPlace(*instruction, i);
        }
      }
      for (const std::string& name : access.writes) defer &= !used_later.contains(name);
      for (const std::string& name : access.reads) defer &= !written_later.contains(name);
      used_later.insert(access.reads.begin(), access.reads.end());
      used_later.insert(access.writes.begin(), access.writes.end());
      written_later.insert(access.writes.begin(), access.writes.end());
      if (!defer) continue;
      plan_.updates.insert(plan_.updates.begin(), std::move(*instruction));
      instruction = instructions.erase(instruction);
    }
  }

  void Finish(Instruction& instruction) {
    const Operator& op = *instruction.op;
    std::vector<int> seen;
    for (const bool outputs : {false, true}) {
      for (int i = 0; i < std::ssize(instruction.arguments); ++i) {
        const int variable = instruction.arguments[i];
        if (variable < 0 || op.SlotOf(i).is_output != outputs) continue;
        if (outputs) {
          AddOutput(instruction, i, std::ranges::count(seen, variable) != 0);
        } else {
          AddInput(instruction, op.SlotOf(i), variable);
        }
        if (instruction.typed_by < 0 && !op.SlotOf(i).Is(kHostValue))
          instruction.typed_by = instruction.arguments[i];
        seen.push_back(variable);
      }
    }
    plan_.random |= op.IsRandom();
    if (request_.cuda && instruction.info->has_kernel && !instruction.info->portable_kernel &&
        !op.RunsOnHost()) {
      LODFLOW_CHECK(instruction.info->cuda.create, "{}: there is no CUDA kernel",
                    instruction.desc.Where());
      instruction.cuda_op = instruction.info->cuda.create(&instruction.desc);
    }
  }

  bool MayBeScalar(const Plan::Var& var) {
    return IsScalar(inference_.Overall(var.owner, var.desc.name)) ||
           inference_.IsMixed(var.owner, var.desc.name);
  }

  void AddInput(Instruction& instruction, const Schema::SlotSpec& slot, int variable) {
    Plan::Var& var = plan_.variables[variable];
    if (!slot.Is(kMayBeUnset) && !(slot.Is(kUnsetIsZero) && ForwardName(var.desc.name))) {
      instruction.required.push_back(variable);
      var.required = !var.initial.IsSet();
    }
    if (!slot.Is(kSparse)) instruction.dense_inputs.push_back(variable);
    if (!slot.Is(kMayBeScalar) && instruction.block < 0 && MayBeScalar(var))
      instruction.scalars.push_back(variable);
    if (slot.Is(kHostValue)) instruction.host_inputs.push_back(variable);
    if (slot.Is(kShapeOnly | kHostValue)) return;
    instruction.data_inputs.push_back(variable);
    var.is_data = true;
  }

  void AddOutput(Instruction& instruction, int argument, bool named_before) {
    int& variable = instruction.arguments[argument];
    plan_.variables[variable].written = true;
    if (instruction.op->SlotOf(argument).Is(kUpdated)) return;
    if (named_before) {
      const int spare = static_cast<int>(plan_.variables.size());
      instruction.moves.push_back({spare, variable});
      plan_.variables.push_back({plan_.variables[variable].desc});
      plan_.variables.back().desc.persistable = false;
      variable = spare;
    }
    instruction.outputs.push_back(variable);
  }

  void CheckInputs() {
    for (const int fetch : plan_.fetches) plan_.variables[fetch].required = true;
    Names missing;
    for (int i = 0; i < std::ssize(plan_.variables); ++i) {
      Plan::Var& var = plan_.variables[i];
      var.required &= !var.written && std::ranges::count(plan_.feeds, i) == 0;
      if (var.required && !var.desc.persistable) missing.push_back(Format("'{}'", var.desc.name));
    }
    LODFLOW_CHECK(missing.empty(), "the run needs {}, which no feed sets and no operator writes",
                  Join(missing));
  }

  const ProgramDesc& program_;
  const PlanRequest& request_;
  ShapeInference inference_;
  std::map<std::string, int> numbers_;
  Plan plan_;
};

}  // namespace

// Only an array that no instruction has written gets here, so inferring again is rare.
Variable Plan::EmptyArray(int v, const Batch& batch) const {
  const Var& array = variables[v];
  if (!HasOpenWidth(array.initial)) return array.initial;
  ProgramDesc exact = *program;
  for (const auto& [name, tensor] : batch) exact.blocks[0].FindVar(name)->dims = tensor.dims();
  ShapeInference inference(exact);
  inference.InferBlock(0);
  return inference.Overall(array.owner, array.desc.name);
}

Plan MakePlan(const ProgramDesc& program, const PlanRequest& request) {
  return Planner(program, request).Make();
}

}  // namespace lodflow
