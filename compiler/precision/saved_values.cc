#include <algorithm>
#include <map>

#include "compiler/analysis/properties.h"
#include "compiler/precision/dense_layers.h"
#include "compiler/precision/passes.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

void MarkPrivateGates(const Values& values, Ops& ops) {
  for (OpDesc& op : ops) {
    if (op.type != "gru" || op.Output("BatchGate").empty()) continue;
    const std::optional<size_t> reader = values.OnlyReader(0, op.Output("BatchGate")[0]);
    if (!reader || ops[*reader].type != "gru_grad") continue;
    op.SetAttr("private_gates", true);
    ops[*reader].SetAttr("private_gates", true);
  }
}

bool IsGradient(const OpDesc& op) {
  return std::ranges::any_of(op.Writes(),
                             [](const auto& name) { return ForwardName(name).has_value(); });
}

bool GivesWeightGradient(const OpDesc& op) {
  return std::ranges::any_of(op.Output("Y@GRAD"),
                             [](const auto& name) { return name != kEmptyName; });
}

bool ReadsData(const OpDesc& desc, const std::string& name) {
  const auto op = Instantiate(desc);
  for (int i = 0; i < std::ssize(op->arguments()); ++i) {
    if (op->arguments()[i].name == name && !op->SlotOf(i).Is(kShapeOnly)) return true;
  }
  return false;
}

// Who reads the input of a dense layer.
struct Readers {
  size_t last_forward = 0;
  std::vector<size_t> gradients;
};

// Nothing if the backward pass needs the value for anything else, so that a copy would only add to
// the memory.
std::optional<Readers> ReadersOf(const Values& values, const std::string& x, size_t backward) {
  const std::vector<OpPosition>& writers = values.use_def.Writers(x);
  if (!values.IsTemporary(x) || values.Floats(0, x) == nullptr || writers.empty() ||
      writers[0].block > 0 || writers[0].index >= backward) {
    return std::nullopt;
  }
  Readers readers = {writers[0].index};
  for (const OpPosition at : values.use_def.Readers(x)) {
    const OpDesc& op = values.use_def.OpAt(at);
    if (at.block > 0) return std::nullopt;
    if (at.index < backward) {
      readers.last_forward = std::max(readers.last_forward, at.index);
    } else if (op.type == "mul_grad" && op.Input("Y")[0] != x &&
               AttrOf<int>(op, "y_num_col_dims") == 1 &&
               AttrOf<int>(op, "x_num_col_dims") == values.Floats(0, x)->dims().rank() - 1) {
      readers.gradients.push_back(at.index);
    } else if (ReadsData(op, x)) {
      return std::nullopt;
    }
  }
  return readers;
}

void SaveRoundedInputs(const Values& values, BlockDesc& block) {
  const size_t backward = std::ranges::find_if(block.ops, IsGradient) - block.ops.begin();
  // The last comes first, so that inserting one leaves the places of the others.
  std::multimap<size_t, OpDesc, std::greater<>> savers;
  for (size_t i = backward; i < block.ops.size(); ++i) {
    const OpDesc& op = block.ops[i];
    if (op.type != "mul_grad" || !GivesWeightGradient(op)) continue;
    const std::string x = op.Input("X")[0], weights = op.Input("Y")[0];
    const std::optional<Readers> readers = ReadersOf(values, x, backward);
    if (!readers || readers->gradients.empty() || !values.use_def.Writers(weights).empty())
      continue;
    const Names saved = {block.AddVar({x + "@ROUNDED"}).name};
    savers.emplace(readers->last_forward,
                   OpDesc{"@save_operand", {{"X", {x}}, {"Y", {weights}}}, {{"Out", saved}}});
    for (const size_t k : readers->gradients) {
      block.ops[k].type = "@saved_mul_grad";
      block.ops[k].SetInput("Saved", saved);
    }
  }
  for (auto& [after, saver] : savers)
    block.ops.insert(block.ops.begin() + after + 1, std::move(saver));
}

}  // namespace

void RoundSavedValues(ProgramDesc& program, const NameSet& kept) {
  const ProgramDesc before = program;
  const Values values(before, kept);
  MarkPrivateGates(values, program.blocks[0].ops);
  SaveRoundedInputs(values, program.blocks[0]);
}

}  // namespace lodflow
