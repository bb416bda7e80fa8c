#include "framework/runtime/liveness.h"

#include <algorithm>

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
    for (const Step& update : plan_.updates) NeedInputs(update, needs);
    SweepBlock(0, needs);
    return needs;
  }

  // Turns the needs after a block into those before it. Returns whether any step is needed.
  bool SweepBlock(int block, Needs& needs) {
    std::vector<Step>& steps = plan_.blocks[block].steps;
    bool any = false;
    std::for_each(steps.rbegin(), steps.rend(), [&](Step& step) {
      const bool needed = step.block >= 0 ? SweepBlockStep(step, needs) : SweepStep(step, needs);
      if (recording_ && !needed) step.op.reset();
      any |= needed;
    });
    std::erase_if(steps, [](const Step& step) { return step.op == nullptr; });
    return any;
  }

  bool SweepStep(Step& step, Needs& needs) const {
    if (!AnyOutputNeeded(step, needs)) return false;
    for (int i = 0; recording_ && i < std::ssize(step.arguments); ++i) {
      int& variable = step.arguments[i];
      if (variable < 0) continue;
      const Schema::SlotSpec& slot = step.op->SlotOf(i);
      const bool unread = slot.is_output && needs[variable] == Need::kNothing;
      if (unread && drop_unread_outputs_ && slot.Is(kOptional) && !slot.Is(kUpdated)) {
        variable = -1;
      } else {
        LetGo(step, variable, needs[variable]);
      }
    }
    ForgetOutputs(step, needs);
    NeedInputs(step, needs);
    return true;
  }

  bool SweepBlockStep(Step& step, Needs& needs) {
    const int block = step.block;
    const BlockPlan& body = plan_.blocks[block];
    Needs& between = between_steps_[block];
    Needs inside = needs;
    if (runs_[block]) NeedInputs(step, inside);
    for (int v = 0; v < count_; ++v) {
      Raise(between[v], inside[v]);
      inside[v] = plan_.variables[v].owner == block ? saved_[v] : between[v];
    }
    if (SweepBlock(block, inside) || AnyOutputNeeded(step, needs)) {
      changed_ |= !runs_[block];
      runs_[block] = true;
    }
    for (int v = 0; v < count_; ++v) {
      const int owner = plan_.variables[v].owner;
      if (owner != block) Raise(owner == body.forward ? saved_[v] : between[v], inside[v]);
    }
    if (!runs_[block]) return false;

    for (int v = 0; recording_ && v < count_; ++v) {
      const bool written = body.writes[v] || std::ranges::count(step.arguments, v) != 0;
      if (written || between[v] > needs[v]) LetGo(step, v, needs[v]);
    }
    needs = between;
    ForgetOutputs(step, needs);
    return true;
  }

  void Raise(Need& need, Need to) {
    changed_ |= to > need;
    need = std::max(need, to);
  }

  static void LetGo(Step& step, int variable, Need after) {
    if (after == Need::kNothing) step.release.push_back(variable);
    if (after == Need::kShape) step.keep_shape.push_back(variable);
  }

  template <class Visit>
  static void ForEachArgument(const Step& step, bool outputs, const Visit& visit) {
    for (int i = 0; i < std::ssize(step.arguments); ++i) {
      const Schema::SlotSpec& slot = step.op->SlotOf(i);
      if (step.arguments[i] >= 0 && slot.is_output == outputs) visit(slot, step.arguments[i]);
    }
  }

  static bool AnyOutputNeeded(const Step& step, const Needs& needs) {
    bool any = false;
    ForEachArgument(step, true, [&](auto& /*slot*/, int v) { any |= needs[v] != Need::kNothing; });
    return any;
  }

  static void ForgetOutputs(const Step& step, Needs& needs) {
    ForEachArgument(step, true, [&](const Schema::SlotSpec& slot, int v) {
      if (!slot.Is(kUpdated)) needs[v] = Need::kNothing;
    });
  }

  static void NeedInputs(const Step& step, Needs& needs) {
    ForEachArgument(step, false, [&](const Schema::SlotSpec& slot, int v) {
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
