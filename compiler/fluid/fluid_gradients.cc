#include "compiler/fluid/fluid_gradients.h"

#include <algorithm>

#include "framework/analysis/blocks.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

bool IsArray(const ProgramDesc& program, int block, const std::string& name) {
  const VarDesc* var = FindVar(program, block, name);
  return var != nullptr && var->kind == VarDesc::Kind::kArray;
}

// Renames a variable in an operator and in the blocks under it.
void Rename(ProgramDesc& program, OpDesc& op, const std::string& from, const std::string& to) {
  op.RenameInputs(from, to);
  op.RenameOutputs(from, to);
  if (!op.SubBlock() || program.blocks[*op.SubBlock()].FindVar(from) != nullptr) return;
  for (OpDesc& inner : program.blocks[*op.SubBlock()].ops) Rename(program, inner, from, to);
}

// One gradient operator. Each gradient that crosses its block's boundary gets an outer accumulator
// with a name of its own, because Fluid reuses names on the two sides.
class Lowering {
 public:
  Lowering(ProgramDesc& program, int block, const OpDesc& op)
      : program_(program),
        block_(block),
        op_(op),
        index_(op.SubBlock().value()),
        body_(program.blocks[index_].ops),
        inputs_(op.type == BuiltInType("while_grad") ? "X" : "Input") {}

  void AppendTo(Ops& ops) {
    const Names& inputs = op_.Input(inputs_);
    const Names& gradients = op_.Output(GradientName(inputs_));
    LODFLOW_CHECK(gradients.empty() || gradients.size() == inputs.size(),
                  "{} has {} variables, but its gradient has {}", inputs_, inputs.size(),
                  gradients.size());
    NameSet bound = Bind(ops);
    Ops after;
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (gradients[i] == kEmptyName) continue;
      const std::string inner = GradientName(inputs[i]);
      const bool carried = bound.erase(inner) != 0;
      Merge(inner, carried, IsArray(program_, block_, inputs[i]));
      after.push_back(CompleteGradientOp(Accumulator(inner), inputs[i], gradients[i]));
    }
    for (const std::string& inner : bound) ReadOnly(inner);

    ops.push_back(op_);
    ops.back().SetInput("Out@GRAD", {});
    ops.back().outputs.clear();
    std::ranges::move(after, std::back_inserter(ops));
  }

 private:
  std::string Accumulator(const std::string& inner) {
    std::string name = Format("{}@OUTER@{}", inner, index_);
    if (!program_.blocks[block_].FindVar(name)) program_.blocks[block_].AddVar({name});
    return name;
  }

  // Returns the inner names of the gradients that come from outside.
  NameSet Bind(Ops& ops) {
    const Names& outer = op_.Input("Out@GRAD");
    Names inner;
    if (const Attribute* names = op_.FindAttr("original_output_grad")) {
      inner = names->As<Names>();
    } else if (op_.Input("Out").size() == outer.size() && op_.type != BuiltInType("while_grad")) {
      std::ranges::transform(op_.Input("Out"), std::back_inserter(inner), GradientName);
    } else {
      inner = outer;
    }
    LODFLOW_CHECK(inner.size() == outer.size(),
                  "Out@GRAD has {} variables, but original_output_grad has {}", outer.size(),
                  inner.size());
    NameSet bound;
    for (size_t i = 0; i < inner.size(); ++i) {
      if (outer[i] == kEmptyName || StaysInside(inner[i])) continue;
      bound.insert(inner[i]);
      ops.push_back(SumOp({outer[i]}, Accumulator(inner[i])));
    }
    return bound;
  }

  // Fluid also lists the gradient of an inner loop's memory, which is read before it is written.
  // That memory belongs to one step of this loop, and so must its gradient.
  bool StaysInside(const std::string& gradient) {
    BlockDesc& block = program_.blocks[index_];
    if (!program_.blocks[block.forward].FindVar(ForwardName(gradient).value_or(""))) return false;
    if (!block.FindVar(gradient)) block.AddVar({gradient});
    return true;
  }

  bool Writes(const OpDesc& op, const std::string& name) const {
    return AccessOf(program_, op).writes.contains(name);
  }

  void Merge(const std::string& inner, bool carried, bool array) {
    const std::string total = Accumulator(inner);
    const auto writes_whole = [&](const OpDesc& op) {
      return Writes(op, inner) && op.type != BuiltInType("write_to_array");
    };
    if (array ? std::ranges::none_of(body_, writes_whole) : carried) {
      // The block can work on the accumulator itself, as long as it adds to an array's entries.
      for (OpDesc& op : body_) {
        if (array && Writes(op, inner)) {
          op = {BuiltInType("read_from_array_grad"),
                {{"I", op.Input("I")}, {"Out@GRAD", op.Input("X")}},
                {{"X@GRAD", {inner}}},
                {},
                op.origin};
        }
        Rename(program_, op, inner, total);
      }
      return;
    }
    const std::string step = Format("{}@STEP@{}", inner, index_);
    bool written = !carried;
    for (OpDesc& op : body_) {
      if (!written && !op.SubBlock()) op.RenameInputs(inner, total);
      written |= Writes(op, inner);
      Rename(program_, op, inner, written ? step : total);
    }
    body_.push_back(SumOp({total, step}, total));
  }

  // Of a tensor that every step overwrites, only the last step's value reached the loss.
  void ReadOnly(const std::string& inner) {
    const bool written = std::ranges::any_of(body_, [&](auto& op) { return Writes(op, inner); });
    for (OpDesc& op : body_) Rename(program_, op, inner, Accumulator(inner));
    if (!written && !IsArray(program_, index_, ForwardName(inner).value_or(inner))) {
      body_.push_back(UnsetOp(Accumulator(inner)));
    }
  }

  ProgramDesc& program_;
  int block_;
  const OpDesc& op_;
  int index_;
  Ops& body_;
  std::string inputs_;
};

void LowerIn(ProgramDesc& program, int block) {
  Ops lowered;
  for (const OpDesc& op : program.blocks[block].ops) {
    const std::optional<int> sub = op.SubBlock();
    if (sub) LowerIn(program, *sub);
    if (sub && program.blocks[*sub].forward >= 0) {
      Within(op.Where(), [&] { Lowering(program, block, op).AppendTo(lowered); });
    } else {
      lowered.push_back(op);
    }
  }
  program.blocks[block].ops = std::move(lowered);
}

// `set` holds the gradients that are sure to be whole.
void CompleteIn(ProgramDesc& program, int block, NameSet set) {
  Ops ops;
  for (const OpDesc& op : program.blocks[block].ops) {
    const auto instance = Instantiate(op);
    bool surely_writes = op.type != BuiltInType("unset");
    for (int i = 0; i < std::ssize(instance->arguments()); ++i) {
      const std::string& name = instance->arguments()[i].name;
      const Schema::SlotSpec& slot = instance->SlotOf(i);
      const std::optional<std::string> forward = ForwardName(name);
      if (slot.Is(kUpdated | kUnsetIsZero | kMayBeUnset)) {
        surely_writes = false;
      } else if (!slot.is_output && forward && FindVar(program, block, *forward) &&
                 set.insert(name).second) {
        ops.push_back(CompleteGradientOp(name, *forward, name));
        ops.back().origin = op.origin;
      }
    }
    ops.push_back(op);
    for (const std::string& name : AccessOf(program, op).writes) {
      set.erase(name);
      const bool array = IsArray(program, block, ForwardName(name).value_or(name));
      if (surely_writes && !op.SubBlock() && !array) set.insert(name);
    }
    if (op.SubBlock()) CompleteIn(program, *op.SubBlock(), set);
  }
  program.blocks[block].ops = std::move(ops);
}

void SaveFor(ProgramDesc& program, int gradient) {
  const int body = program.blocks[gradient].forward;
  const Access forward = AccessOfBlock(program, body);
  const Access backward = AccessOfBlock(program, gradient);
  Ops& ops = program.blocks[body].ops;
  for (const std::string& name : backward.reads) {
    const VarDesc* var = FindVar(program, body, name);
    const bool used = forward.reads.contains(name) || forward.writes.contains(name);
    if (!used || backward.writes.contains(name) || !var || var->kind != VarDesc::Kind::kTensor) {
      continue;
    }
    // A gradient operator's Out is what the step left; its other slots, what the step found.
    const std::string found = Format("{}@BEFORE@{}", name, body);
    const std::string left = Format("{}@AFTER@{}", name, body);
    for (OpDesc& op : program.blocks[gradient].ops) {
      if (op.Input("Out") == Names{name}) op.SetInput("Out", {left});
      Rename(program, op, name, forward.reads_first.contains(name) ? found : left);
    }
    if (forward.reads_first.contains(name)) ops.insert(ops.begin(), AssignOp(name, found));
    ops.push_back(AssignOp(name, left));
  }
}

void SaveOuterValues(ProgramDesc& program) {
  std::vector<int> gradient_blocks;
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    const std::optional<int> sub = op.SubBlock();
    if (sub && program.blocks[*sub].forward >= 0) gradient_blocks.push_back(*sub);
  });
  // Inner blocks first, so that each saves what its own steps saw.
  std::for_each(gradient_blocks.rbegin(), gradient_blocks.rend(), [&](int block) {
    SaveFor(program, block);
    DeclareVariables(program);
  });
}

}  // namespace

void AdoptFluidGradients(ProgramDesc& program) {
  LowerIn(program, 0);
  DeclareVariables(program);
  CompleteIn(program, 0, {});
  SaveOuterValues(program);
}

}  // namespace lodflow
