// A program with every name resolved, for one set of feeds and fetches. A variable is a position in
// a frame's flat list. A loop reuses the same positions in every step.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "framework/program.h"
#include "framework/registry.h"

namespace lodflow {

struct Instruction {
  OpDesc desc;
  const OpInfo* info = nullptr;
  std::unique_ptr<Operator> op;
  /// The same operator from the CUDA library, if it has typed kernels and the plan is for a GPU.
  std::unique_ptr<Operator> cuda_op;
  /// The variable of each of the operator's arguments, or -1.
  std::vector<int> arguments;
  /// The sub-block, or -1.
  int block = -1;
  /// So many instructions, from this one on, share their launches.
  int group = 1;

  // Before the operator runs.
  std::vector<int> required;      ///< Inputs that must be set.
  std::vector<int> data_inputs;   ///< Inputs that must be on the kernel's device.
  std::vector<int> host_inputs;   ///< Those that a kernel reads on the host.
  std::vector<int> dense_inputs;  ///< Those that must not be SelectedRows.
  std::vector<int> scalars;       ///< Those that may be scalars, and must be seen in the shape [1].
  std::vector<int> outputs;       ///< Variables to clear.
  int typed_by = -1;              ///< The variable whose type selects the kernel.

  // After it.
  /// An output that is also an input is written to a spare variable, and then moved.
  struct Move {
    int from;
    int to;
  };
  std::vector<Move> moves;
  std::vector<int> release;     ///< Variables that nothing needs any more.
  std::vector<int> keep_shape;  ///< Those of which only the shape is still needed.
};

struct BlockPlan {
  std::vector<Instruction> instructions;
  /// For a gradient block, the block that it replays; else -1.
  int forward = -1;
  /// The block's own variables that its gradient block reads.
  std::vector<int> saved;
  /// For each variable, whether the block or one inside it writes it.
  std::vector<bool> writes;
};

struct Plan {
  /// The empty array that variable `v` starts as in a run with these feeds.
  Variable EmptyArray(int v, const Batch& batch) const;

  /// The instructions of block 0 on either side of the @suspend. With none, all are before it.
  std::span<const Instruction> BeforeSuspend() const {
    return std::span(blocks[0].instructions)
        .first(suspend_at.value_or(blocks[0].instructions.size()));
  }
  std::span<const Instruction> AfterSuspend() const {
    return std::span(blocks[0].instructions).subspan(*suspend_at + 1);
  }
  const Instruction& Suspend() const { return blocks[0].instructions[*suspend_at]; }
  /// The variables that the @suspend hands out, and those that take their gradients, or -1.
  std::span<const int> ForwardResults() const { return SuspendSlot(0); }
  std::span<const int> Cotangents() const { return SuspendSlot(1); }
  std::span<const int> SuspendSlot(int index) const {
    const Schema::SlotSpec& slot = Suspend().op->schema().slots[index];
    return std::span(Suspend().arguments).subspan(slot.first, slot.size);
  }

  struct Var {
    VarDesc desc;
    int owner = 0;
    /// For an array: the empty array that it starts as.
    Variable initial;
    bool read = false;      ///< Its value at the start of a run may be used.
    bool written = false;   ///< Some operator writes it.
    bool is_data = false;   ///< It is among some instruction's `data_inputs`.
    bool required = false;  ///< The run cannot do without its value at the start.
  };

  std::vector<Var> variables;
  std::vector<BlockPlan> blocks;
  /// Optimizer instructions, which run last so that they can update parameters in place.
  std::vector<Instruction> updates;
  std::vector<int> feeds;
  std::vector<int> fetches;
  /// For a split program: the position in block 0 at which a run pauses.
  std::optional<size_t> suspend_at;
  bool random = false;
  /// Whether a feed may have another number of LoD levels than is declared.
  bool any_lod = false;
  /// Kept only if some array's width depends on the feeds.
  std::unique_ptr<const ProgramDesc> program;
};

struct PlanRequest {
  Names feeds;
  Names fetches;
  bool cuda = false;
  /// If false, every output is computed and no parameter is updated in place.
  bool optimize = true;
  /// False asks for only the second of those.
  bool in_place = true;
};

/// The program must be verified, with unique names and no feed or fetch operators.
Plan MakePlan(const ProgramDesc& program, const PlanRequest& request);

}  // namespace lodflow
