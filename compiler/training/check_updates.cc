#include "compiler/training/check_updates.h"

#include <algorithm>
#include <map>

#include "framework/analysis/blocks.h"
#include "framework/goal.h"
#include "framework/origin.h"
#include "framework/registry.h"
#include "framework/runtime/shared_launch.h"

namespace lodflow {
namespace {

bool IsOptimizer(const Schema& schema) {
  const auto has = [&](std::string_view input) { return schema.FindSlot(input, false) != nullptr; };
  return has("Param") && has("Grad") && has("LearningRate") &&
         std::ranges::any_of(schema.slots, [](const auto& slot) { return slot.in_place_of >= 0; });
}

// An error or a profile then names the user's operator.
OpDesc StandingFor(const OpDesc& op, OpDesc check) {
  check.SetAttr(kStandsFor, Format("the check of {}", op.Where()));
  return check;
}

OpDesc CheckOf(const OpDesc& optimizer, const std::string& checked_rate) {
  OpDesc check = {"@check_update", {}, {{"Out", {checked_rate}}}};
  for (const char* slot : {"Param", "Grad", "LearningRate", "Velocity"}) {
    check.SetInput(slot, optimizer.Input(slot));
  }
  check.SetAttr("adaptive",
                !optimizer.Input("Moment").empty() || !optimizer.Input("Moment2").empty());
  check.SetAttr(kSharesLaunch, true);
  return StandingFor(optimizer, std::move(check));
}

}  // namespace

void CheckUpdates(ProgramDesc& program) {
  std::map<std::string, OpDesc> state_checks;
  for (int index = 0; index < std::ssize(program.blocks); ++index) {
    BlockDesc& block = program.blocks[index];
    const auto is_floating_parameter = [&](const std::string& name) {
      const VarDesc* var = FindVar(program, index, name);
      return var != nullptr && var->IsParameter() && IsFloat(var->dtype);
    };
    for (OpDesc& op : std::exchange(block.ops, {})) {
      const bool writes = std::ranges::any_of(op.Writes(), is_floating_parameter);
      const Schema schema = writes ? Instantiate(op)->schema() : Schema();
      if (IsOptimizer(schema)) {
        const std::string rate =
            block.AddVar({Format("@RATE@{}.{}", index, block.ops.size())}).name;
        block.ops.push_back(CheckOf(op, rate));
        op.SetInput("LearningRate", {rate});
      }
      for (const Schema::SlotSpec& slot : schema.slots) {
        if (slot.state_of < 0 || slot.in_place_of >= 0 || slot.size == 0) continue;
        const Names& state = op.Output(slot.name);
        if (!is_floating_parameter(state[0])) continue;
        state_checks[state[0]] =
            StandingFor(op, {"@check_state", {{"X", state}}, {{"Out", state}}});
      }
      block.ops.push_back(std::move(op));
    }
  }
  // A split program commits at the end of its forward part.
  std::vector<OpDesc>& ops = program.blocks[0].ops;
  auto commit = std::ranges::find(ops, kSuspend, &OpDesc::type);
  for (auto& [name, check] : state_checks) commit = ops.insert(commit, std::move(check)) + 1;
}

}  // namespace lodflow
