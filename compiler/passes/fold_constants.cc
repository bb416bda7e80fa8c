#include "compiler/passes/fold_constants.h"

#include <unordered_map>

#include "compiler/analysis/partial_evaluation.h"
#include "compiler/analysis/properties.h"
#include "framework/analysis/dead_code.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

// Empty unless the operator is a branch on one bool.
std::string ConditionOf(const OpDesc& op) {
  const bool branches = op.type == "conditional_block" && AttrOf<bool>(op, "is_scalar_condition");
  return branches ? op.Input("Cond")[0] : "";
}

class ConstantFolder {
 public:
  ConstantFolder(ProgramDesc& program, const Batch& feeds)
      : program_(program), inference_(program) {
    for (const auto& [name, tensor] : feeds) {
      program.blocks[0].FindVar(name)->dims = tensor.dims().AtLeast1D();
      if (tensor.has_memory()) constants_[name] = {tensor, /*written=*/true};
    }
  }

  void Run(const NameSet& kept) {
    FoldAll(std::exchange(program_.blocks[0].ops, {}));
    WriteOut(kept);
    program_.blocks[0].ops = std::move(folded_);
  }

 private:
  struct Constant {
    LoDTensor value;
    bool written = false;  // Whether an operator has given the variable that value yet.
  };

  void FoldAll(Ops ops) {
    for (OpDesc& op : ops) {
      const auto condition = constants_.find(ConditionOf(op));
      if (condition == constants_.end() || condition->second.value.numel() != 1) {
        if (op.SubBlock() || !Fold(op)) Keep(std::move(op));
      } else if (*condition->second.value.data<bool>()) {
        Inline(*op.SubBlock());
      }
    }
  }

  void Inline(int block) {
    for (VarDesc& var : program_.blocks[block].TakeVars())
      program_.blocks[0].AddVar(std::move(var));
    for (BlockDesc& other : program_.blocks) {
      if (other.parent == block) other.parent = 0;
    }
    FoldAll(std::exchange(program_.blocks[block].ops, {}));
  }

  const LoDTensor* ValueOf(const std::string& name) {
    if (const auto found = constants_.find(name); found != constants_.end())
      return &found->second.value;
    const Variable& value = inference_.Current(0, name);
    return value.Holds<LoDTensor>() ? &value.Get<LoDTensor>() : nullptr;
  }

  bool Fold(OpDesc& desc) {
    const ValueLookup lookup = [&](const std::string& name) { return ValueOf(name); };
    std::unique_ptr<Operator> op = FoldOverrides(desc, lookup);
    const Names names = desc.Writes();
    if (names.size() != 1 || !IsBuiltIn(desc.type) || !IsConstant(*op, lookup) ||
        program_.blocks[0].FindVar(names[0])->persistable) {
      return false;
    }
    const LoDTensor abstract = InferResults(*op, lookup)[0];
    if (abstract.numel() == kUnknown || abstract.numel() > kSmallConstant ||
        abstract.NumLevels() > 0 || abstract.dims().is_scalar()) {
      return false;
    }
    constants_[names[0]] = {ComputeResults(desc, std::move(op), lookup)[0]};
    inference_.Assume(0, names[0], abstract);
    return true;
  }

  void Keep(OpDesc op) {
    const Access access = AccessOf(program_, op);
    WriteOut(access.reads);
    if (op.SubBlock()) WriteOut(access.writes);
    for (const std::string& name : access.writes) constants_.erase(name);
    inference_.InferOp(0, op);
    folded_.push_back(std::move(op));
  }

  void WriteOut(const NameSet& names) {
    for (const std::string& name : names) {
      const auto found = constants_.find(name);
      if (found != constants_.end() && !std::exchange(found->second.written, true))
        folded_.push_back(ConstantOperator(name, found->second.value));
    }
  }

  ProgramDesc& program_;
  ShapeInference inference_;
  std::unordered_map<std::string, Constant> constants_;
  Ops folded_;
};

// Adds the inputs from whose values a variable is computed. False if it needs more than those.
bool AddSources(const UseDef& use_def, const std::string& result, NameSet& sources) {
  NameSet seen = {result};
  for (Names pending = {result}; !pending.empty();) {
    const std::string name = std::move(pending.back());
    pending.pop_back();
    const std::vector<OpPosition>& writers = use_def.Writers(name);
    if (writers.empty()) {
      const VarDesc* var = use_def.program().blocks[0].FindVar(name);
      if (!var || var->persistable || IsFloat(var->dtype) || var->dims.Product() != 1) return false;
      sources.insert(name);
      continue;
    }
    if (writers.size() > 1) return false;
    const std::unique_ptr<Operator> op = Instantiate(use_def.OpAt(writers[0]));
    for (int i = 0; i < std::ssize(op->arguments()); ++i) {
      const std::string& read = op->arguments()[i].name;
      const bool reads_values = !op->SlotOf(i).is_output && !op->SlotOf(i).Is(kShapeOnly);
      if (reads_values && seen.insert(read).second) pending.push_back(read);
    }
  }
  return true;
}

}  // namespace

void FoldConstants(ProgramDesc& program, const Batch& feeds, const NameSet& kept) {
  ConstantFolder(program, feeds).Run(kept);
  RemoveUnusedBlocks(program);
}

NameSet DecidingInputs(const ProgramDesc& program) {
  NameSet deciding;
  if (program.blocks.size() == 1) return deciding;
  ProgramDesc working = program;
  std::erase_if(working.blocks[0].ops, [](const OpDesc& op) { return op.IsFeedOrFetch(); });
  const UseDef use_def(working);
  for (const OpDesc& op : working.blocks[0].ops) {
    NameSet sources;
    const std::string condition = ConditionOf(op);
    if (!condition.empty() && AddSources(use_def, condition, sources)) deciding.merge(sources);
  }
  return deciding;
}

}  // namespace lodflow
