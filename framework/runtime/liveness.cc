#include "framework/runtime/liveness.h"

#include <algorithm>

#include "framework/goal.h"

namespace lodflow {
namespace {

enum class Need : uint8_t { kNothing, kShape, kData };
using Needs = std::vector<Need>;

// Sweeps the plan from its end until nothing changes, then once more to write down the result.
// Every sub-block is taken for a loop that runs zero or more times.
class Liveness {
 public:
  Liveness(Plan& plan, bool drop_unread_outputs)
      : plan_(plan),
        drop_unread_outputs_(drop_unread_outputs),
        count_(static_cast<int>(plan.variables.size())),
        saved_(count_),
        between_steps_(plan.blocks.size(), Needs(count_)),
        runs_(plan.blocks.size()) {}

  void Apply() {
    while (std::exchange(changed_, false)) SweepPlan();
    recording_ = true;
    const Needs at_start = SweepPlan();
    for (int v = 0; v < count_; ++v) {
      plan_.variables[v].read = at_start[v] != Need::kNothing;
      if (saved_[v] != Need::kNothing) plan_.blocks[plan_.variables[v].owner].saved.push_back(v);
    }
  }

 private:
  Needs SweepPlan() {
    Needs needs(count_);
    for (const int fetch : plan_.fetches) needs[fetch] = Need::kData;
    for (int v = 0; v < count_; ++v) {
      const bool changed = plan_.blocks[0].writes[v] || std::ranges::count(plan_.feeds, v) != 0;
      if (changed && plan_.variables[v].desc.persistable) needs[v] = Need::kData;
    }
    for (const Instruction& update : plan_.updates) NeedInputs(update, needs);
    SweepBlock(0, needs);
    return needs;
  }

  // Turns the needs after a block into those before it. Returns whether any instruction is needed.
  bool SweepBlock(int block, Needs& needs) {
    std::vector<Instruction>& instructions = plan_.blocks[block].instructions;
    bool any = false;
    std::for_each(instructions.rbegin(), instructions.rend(), [&](Instruction& instruction) {
      const bool needed = instruction.block >= 0 ? SweepControlFlow(instruction, needs)
                                                 : SweepOperator(instruction, needs);
      if (recording_ && !needed) instruction.op.reset();
      any |= needed;
    });
    std::erase_if(instructions,
                  [](const Instruction& instruction) { return instruction.op == nullptr; });
    return any;
  }

  bool SweepOperator(Instruction& instruction, Needs& needs) const {
    if (!AnyOutputNeeded(instruction, needs) && instruction.desc.type != kSuspend) return false;
    for (int i = 0; recording_ && i < std::ssize(instruction.arguments); ++i) {
      int& variable = instruction.arguments[i];
      if (variable < 0) continue;
      const Schema::SlotSpec& slot = instruction.op->SlotOf(i);
      const bool unread = slot.is_output && needs[variable] == Need::kNothing;
      if (unread && drop_unread_outputs_ && slot.Is(kOptional) && !slot.Is(kUpdated)) {
        variable = -1;
      } else {
        LetGo(instruction, variable, needs[variable]);
      }
    }
    ForgetOutputs(instruction, needs);
    NeedInputs(instruction, needs);
    return true;
  }

  bool SweepControlFlow(Instruction& instruction, Needs& needs) {
    const int block = instruction.block;
    const BlockPlan& body = plan_.blocks[block];
    Needs& between = between_steps_[block];
    Needs inside = needs;
    if (runs_[block]) NeedInputs(instruction, inside);
    for (int v = 0; v < count_; ++v) {
      Raise(between[v], inside[v]);
      inside[v] = plan_.variables[v].owner == block ? saved_[v] : between[v];
    }
    if (SweepBlock(block, inside) || AnyOutputNeeded(instruction, needs)) {
      changed_ |= !runs_[block];
      runs_[block] = true;
    }
    for (int v = 0; v < count_; ++v) {
      const int owner = plan_.variables[v].owner;
      if (owner != block) Raise(owner == body.forward ? saved_[v] : between[v], inside[v]);
    }
    if (!runs_[block]) return false;

    for (int v = 0; recording_ && v < count_; ++v) {
      const bool written = body.writes[v] || std::ranges::count(instruction.arguments, v) != 0;
      if (written || between[v] > needs[v]) LetGo(instruction, v, needs[v]);
    }
    needs = between;
    ForgetOutputs(instruction, needs);
    return true;
  }

  void Raise(Need& need, Need to) {
    changed_ |= to > need;
    need = std::max(need, to);
  }

  static void LetGo(Instruction& instruction, int variable, Need after) {
    if (after == Need::kNothing) instruction.release.push_back(variable);
    if (after == Need::kShape) instruction.keep_shape.push_back(variable);
  }

  template <class Visit>
  static void ForEachArgument(const Instruction& instruction, bool outputs, const Visit& visit) {
    for (int i = 0; i < std::ssize(instruction.arguments); ++i) {
      const Schema::SlotSpec& slot = instruction.op->SlotOf(i);
      if (instruction.arguments[i] >= 0 && slot.is_output == outputs)
        visit(slot, instruction.arguments[i]);
    }
  }

  static bool AnyOutputNeeded(const Instruction& instruction, const Needs& needs) {
    bool any = false;
    ForEachArgument(instruction, true,
                    [&](auto& /*slot*/, int v) { any |= needs[v] != Need::kNothing; });
    return any;
  }

  static void ForgetOutputs(const Instruction& instruction, Needs& needs) {
    ForEachArgument(instruction, true, [&](const Schema::SlotSpec& slot, int v) {
      if (!slot.Is(kUpdated)) needs[v] = Need::kNothing;
    });
  }

  static void NeedInputs(const Instruction& instruction, Needs& needs) {
    ForEachArgument(instruction, false, [&](const Schema::SlotSpec& slot, int v) {
      needs[v] = std::max(needs[v], slot.Is(kShapeOnly) ? Need::kShape : Need::kData);
    });
  }

  Plan& plan_;
  const bool drop_unread_outputs_;
  const int count_;
  Needs saved_;                       // What gradient blocks need of forward blocks' own variables.
  std::vector<Needs> between_steps_;  // For each block, what is needed before and after any step.
  std::vector<bool> runs_;
  bool changed_ = true;
  bool recording_ = false;
};

}  // namespace

void ApplyLiveness(Plan& plan, bool drop_unread_outputs) {
  Liveness(plan, drop_unread_outputs).Apply();
}

}  // namespace lodflow
