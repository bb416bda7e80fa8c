// Reverse-mode automatic differentiation of a program.
//
// The backward program undoes the forward one, operator by operator. Each variable x has a single
// accumulator x@GRAD, which holds the gradient of the value that x had at that point of the forward
// program. Undoing y = f(x) adds to x@GRAD and then clears y@GRAD, since any earlier y is another
// value. Loops and branches need no further rule: their gradient blocks use the same accumulators.
#include "framework/autodiff/backward.h"

#include <algorithm>
#include <map>

#include "framework/analysis/blocks.h"
#include "framework/autodiff/gradient_flow.h"
#include "framework/autodiff/saved_values.h"
#include "framework/registry.h"

namespace lodflow {

namespace {

// Gives a name of its own to each output that has none, since a gradient may read it, and to each
// that a later output of the same operator replaces. Those that stay unread are dropped again.
void NameEveryOutput(ProgramDesc& program) {
  int next_name = 0;
  EditEachOp(program, 0, [&](int /*block*/, OpDesc& op) {
    const auto instance = Instantiate(op);
    Names later = op.Writes();
    for (const Schema::SlotSpec& slot : instance->schema().slots) {
      if (!slot.is_output || slot.Is(kSummary | kUpdated) || slot.in_place_of >= 0) continue;
      Names names = op.Output(slot.name);
      if (names.empty() && !slot.Is(kList)) names.emplace_back(kEmptyName);
      for (std::string& name : names) {
        if (name != kEmptyName) later.erase(std::ranges::find(later, name));
        if (name != kEmptyName && std::ranges::count(later, name) == 0) continue;
        name = Format("@{}@{}", slot.name, next_name++);
      }
      op.SetOutput(slot.name, names);
    }
  });
  DeclareVariables(program);
}

bool IsOptimizer(const OpDesc& op) {
  return std::ranges::any_of(OperatorInfo(op.type).schema().slots,
                             [](const Schema::SlotSpec& slot) { return slot.in_place_of >= 0; });
}

}  // namespace

class Backward {
 public:
  Backward(ProgramDesc& program, const BackwardRequest& request)
      : program_(program), request_(request), flow_(program, request), saved_(program, Inputs()) {}

  Names Append() {
    Names trained;
    std::ranges::copy_if(request_.parameters, std::back_inserter(trained),
                         [&](const std::string& name) { return flow_.active().contains(name); });
    NameSet results(trained.begin(), trained.end());
    results.insert(request_.wanted.begin(), request_.wanted.end());

    Ops ops;
    Ops last_ops;
    NameSet initial;
    for (const std::string& name : results) {
      if (const std::optional<int> writer = DefiningOp(name)) {
        captures_.emplace(*writer, name);
        last_ops.push_back(AssignOp(CaptureName(name), GradientName(name)));
      } else {
        initial.insert(name);
      }
    }
    ops.push_back({BuiltInType("fill_any_like"),
                   {{"X", {request_.loss}}},
                   {{"Out", {GradientName(request_.loss)}}},
                   {{"value", 1.0}}});
    states_[request_.loss] = State::kSet;
    UndoBlock(0, ops);
    for (const std::string& name : initial) {
      Complete(name, saved_.InitialValue(name), GradientName(name), ops);
    }

    std::ranges::move(last_ops, std::back_inserter(ops));
    std::ranges::move(ops, std::back_inserter(program_.blocks[0].ops));
    saved_.RemoveUnread();
    DeclareAccumulators();
    DeclareVariables(program_);
    return trained;
  }

 private:
  // What is known of an accumulator at this point of the backward program.
  enum class State {
    kUnset,
    kStale,  // Zero, though it still holds the gradient of a later value.
    kMaybe,  // Only a run can tell.
    kSet,
  };

  static std::string CaptureName(const std::string& name) { return GradientName(name) + "@KEPT"; }

  // The operator of block 0 whose result is the value that `name@GRAD` is about, unless that is the
  // value that the run starts with.
  std::optional<int> DefiningOp(const std::string& name) const {
    if (flow_.HasInitialValue(name)) return std::nullopt;
    std::optional<int> writer;
    const Ops& ops = program_.blocks[0].ops;
    for (int index = 0; index < std::ssize(ops); ++index) {
      if (!AccessOf(program_, ops[index]).writes.contains(name)) continue;
      if (!writer && !ops[index].SubBlock()) return index;
      writer = index;
    }
    return writer;
  }

  bool HasGradient(const std::string& name) {
    return flow_.active().contains(name) && states_[name] >= State::kMaybe;
  }

  void Clear(const std::string& name) {
    const auto state = states_.find(name);
    if (state != states_.end() && state->second != State::kUnset) state->second = State::kStale;
  }

  // Makes a stale accumulator really unset.
  void Settle(const std::string& name, Ops& ops) {
    if (states_[name] != State::kStale) return;
    ops.push_back(UnsetOp(GradientName(name)));
    states_[name] = State::kUnset;
  }

  void Complete(const std::string& name, const std::string& value, const std::string& to,
                Ops& ops) {
    Settle(name, ops);
    ops.push_back(CompleteGradientOp(GradientName(name), value, to));
  }

  // An array may always lack some entries.
  void MarkWritten(const std::string& name, bool surely) {
    states_[name] = surely && !flow_.IsArray(name) ? State::kSet : State::kMaybe;
  }

  void UndoBlock(int block, Ops& ops) {
    const Ops forward = program_.blocks[block].ops;
    const Ops values = saved_.Insert(block);
    for (int index = static_cast<int>(forward.size()) - 1; index >= 0; --index) {
      if (block == 0) Capture(index, forward[index], values[index], ops);
      if (forward[index].SubBlock()) {
        UndoBlockOp(block, forward[index], values[index], ops);
      } else {
        UndoOp(forward[index], values[index], ops);
      }
    }
  }

  // The name under which the value that `op` wrote to `name` can still be read.
  static std::string ValueWritten(const std::string& name, const OpDesc& op, const OpDesc& values) {
    const Names writes = op.Writes();
    const auto found = std::ranges::find(writes, name);
    return found != writes.end() ? values.Writes()[found - writes.begin()] : name;
  }

  void Capture(int index, const OpDesc& op, const OpDesc& values, Ops& ops) {
    for (auto [capture, end] = captures_.equal_range(index); capture != end; ++capture) {
      const std::string& name = capture->second;
      Complete(name, ValueWritten(name, op, values), CaptureName(name), ops);
    }
  }

  GradientMaker Make(const OpDesc& op, const OpDesc& values, std::function<int()> block_gradient) {
    GradientMaker maker(op, values, flow_.active(), next_name_, std::move(block_gradient));
    OperatorInfo(op.type).gradient(maker);
    return maker;
  }

  void UndoBlockOp(int block, const OpDesc& op, const OpDesc& values, Ops& ops) {
    const Access access = AccessOf(program_, op);
    if (std::ranges::none_of(access.writes, [&](auto& name) { return HasGradient(name); })) return;

    // The gradient block may run any number of times, so it must end in the state it starts in.
    std::map<std::string, State> on_entry;
    for (const std::string& name : flow_.active()) {
      if (!access.reads.contains(name) && !access.writes.contains(name)) continue;
      Settle(name, ops);
      if (states_[name] != State::kSet || access.writes.contains(name)) MarkWritten(name, false);
      on_entry[name] = states_[name];
    }
    const auto undo_sub_block = [&] {
      const int index = static_cast<int>(program_.blocks.size());
      BlockDesc& gradient = program_.blocks.emplace_back();
      gradient.parent = gradient_blocks_.at(block);
      gradient.forward = op.SubBlock().value();
      gradient_blocks_[gradient.forward] = index;
      UndoBlock(gradient.forward, gradient.ops);
      for (const auto& [name, state] : on_entry) {
        Settle(name, gradient.ops);
        states_[name] = state;
      }
      return index;
    };
    std::ranges::move(Make(op, values, undo_sub_block).ops_, std::back_inserter(ops));
  }

  void UndoOp(const OpDesc& op, const OpDesc& values, Ops& ops) {
    bool receives = false;
    for (const std::string& name : op.Writes()) {
      if (flow_.Stops(name)) Clear(name);
      receives |= HasGradient(name);
    }
    const auto is_active = [&](const std::string& name) { return flow_.active().contains(name); };
    // Even with no gradient to pass on, an operator that updates must consume its part of one.
    const NameSet updated = UpdatedBy(op);
    if (!receives || (updated.empty() && std::ranges::none_of(op.Reads(), is_active))) {
      for (const std::string& name : op.Writes()) Clear(name);
      return;
    }

    GradientMaker maker = Within(op.Where(), [&] { return Make(op, values, nullptr); });
    for (OpDesc& made : maker.ops_) PrepareAccumulators(made, op, values, ops);
    for (const std::string& name : op.Writes()) {
      if (!updated.contains(name)) Clear(name);
    }
    Ops sums;
    for (const auto& [name, part] : maker.contributions_) Accumulate(name, part, maker.ops_, sums);
    std::ranges::move(maker.ops_, std::back_inserter(ops));
    std::ranges::move(sums, std::back_inserter(ops));
  }

  static NameSet UpdatedBy(const OpDesc& desc) {
    const auto op = Instantiate(desc);
    NameSet updated;
    for (int i = 0; i < std::ssize(op->arguments()); ++i) {
      if (op->SlotOf(i).Is(kUpdated)) updated.insert(op->arguments()[i].name);
    }
    return updated;
  }

  // The tensors that start with a value even if no slot reads it: feeds, and what an update may
  // keep.
  NameSet Inputs() const {
    NameSet names(request_.feeds.begin(), request_.feeds.end());
    ForEachOp(program_, 0, [&](int /*block*/, const OpDesc& op) {
      for (const std::string& name : op.Writes()) {
        if (flow_.HasInitialValue(name) && !flow_.IsArray(name) && UpdatedBy(op).contains(name))
          names.insert(name);
      }
    });
    return names;
  }

  // Gets the accumulators that `made` names into the state that its schema asks for.
  void PrepareAccumulators(OpDesc& made, const OpDesc& op, const OpDesc& values, Ops& ops) {
    const auto instance = Instantiate(made);
    for (int i = 0; i < std::ssize(instance->arguments()); ++i) {
      const std::string& argument = instance->arguments()[i].name;
      const std::string name = ForwardName(argument).value_or("");
      if (argument != GradientName(name)) continue;
      const Schema::SlotSpec& slot = instance->SlotOf(i);
      Settle(name, ops);
      if (slot.is_output) {
        MarkWritten(name, false);
      } else if (slot.Is(kOptional) && !slot.Is(kList) && states_[name] == State::kUnset) {
        made.SetInput(slot.name, {});
      } else if (!slot.Is(kUnsetIsZero | kMayBeUnset) && states_[name] != State::kSet) {
        Complete(name, ValueWritten(name, op, values), argument, ops);
        MarkWritten(name, true);
      }
    }
  }

  // Adds `part`, which one of `made` writes, to the gradient of `name`.
  void Accumulate(const std::string& name, const std::string& part, Ops& made, Ops& sums) {
    const std::string total = GradientName(name);
    const auto names = [](const Names& list, const std::string& wanted) {
      return std::ranges::count(list, wanted) != 0;
    };
    bool written = false;
    bool surely = true;
    bool total_in_use = false;
    for (const OpDesc& op : made) {
      written |= names(op.Writes(), part);
      surely &= !UpdatedBy(op).contains(part);
      total_in_use |= names(op.Reads(), total) || names(op.Writes(), total);
    }
    if (!written) return;
    if (states_[name] >= State::kMaybe) {
      sums.push_back(SumOp({total, part}, total));
    } else if (total_in_use || !surely) {
      sums.push_back(SumOp({part}, total));
    } else {
      for (OpDesc& op : made) {
        op.RenameInputs(part, total);
        op.RenameOutputs(part, total);
      }
    }
    MarkWritten(name, surely || states_[name] == State::kSet);
  }

  // An accumulator lives as long as its variable does: that of a loop's local, for one step.
  void DeclareAccumulators() {
    for (const auto& [name, state] : states_) {
      const auto block = gradient_blocks_.find(flow_.OwnerOf(name));
      if (block == gradient_blocks_.end()) continue;
      const std::string total = GradientName(name);
      LODFLOW_CHECK(std::ranges::count(request_.feeds, total) == 0,
                    "'{}' is computed as a gradient, so it cannot be fed", total);
      if (!FindVar(program_, block->second, total)) program_.blocks[block->second].AddVar({total});
    }
  }

  ProgramDesc& program_;
  const BackwardRequest& request_;
  GradientFlow flow_;
  SavedValues saved_;
  std::map<std::string, State> states_;
  std::multimap<int, std::string> captures_;
  std::map<int, int> gradient_blocks_ = {{0, 0}};
  int next_name_ = 0;
};

Names AppendBackward(ProgramDesc& program, const BackwardRequest& request) {
  NameEveryOutput(program);
  return Backward(program, request).Append();
}

bool HasBackward(const ProgramDesc& program) {
  ProgramDesc forward = program;
  RemoveBackward(forward);
  return forward.blocks[0].ops.size() < program.blocks[0].ops.size();
}

void RemoveBackward(ProgramDesc& program) {
  constexpr int kBackwardOrOptimize = 1 | 2;  // Bits of Fluid's `op_role`.
  NameSet gone;
  Ops kept;
  for (const OpDesc& op : program.blocks[0].ops) {
    const Access access = AccessOf(program, op);
    const Attribute* role = op.FindAttr("op_role");
    bool remove = role != nullptr && (role->As<int>() & kBackwardOrOptimize) != 0;
    for (const std::string& name : access.writes) remove |= ForwardName(name) && op.type != "feed";
    for (const std::string& name : access.reads) remove |= gone.contains(name);
    remove |= !op.IsFeedOrFetch() && IsOptimizer(op);
    if (!remove) {
      kept.push_back(op);
      continue;
    }
    // What only the removed operators write is gone with them. Parameters and counters stay.
    for (const std::string& name : access.writes) {
      if (ForwardName(name) || !access.reads.contains(name)) gone.insert(name);
    }
  }
  program.blocks[0].ops = std::move(kept);
  RemoveUnusedBlocks(program);
}

}  // namespace lodflow
