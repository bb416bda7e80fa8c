#include "compiler/loops/scan_editor.h"

#include <algorithm>

#include "compiler/loops/row_wise.h"
#include "framework/registry.h"

namespace lodflow {

ScanEditor::ScanEditor(Loops& loops, int block, size_t index)
    : LoopContext(loops, block, index), scan(Scan::Open(program, outer_ops()[index])) {
  NameSet attached;
  for (const Scan::Port& port : scan.inputs) attached.insert(port.inner);
  for (const Scan::Port& port : scan.statics) attached.insert(port.inner);
  for (const Scan::State& state : scan.states) attached.insert(state.old);
  const auto is_attached = [&](const std::string& name) { return attached.contains(name); };
  for (const OpDesc& op : step()) {
    Access access = AccessOf(program, op);
    (std::ranges::any_of(access.reads, is_attached) ? attached : detached_).merge(access.writes);
  }
}

std::string ScanEditor::Emit(Ops& ops, const std::string& type, std::vector<Slot> inputs,
                             OpDesc::Attributes attrs, const std::string& slot) const {
  std::string result = NewOuter(inputs.empty() ? "constant" : inputs[0].arguments[0]);
  ops.push_back(
      {BuiltInType(type), std::move(inputs), {{slot, {result}}}, std::move(attrs), scan.origin});
  return result;
}

Names ScanEditor::Split(const std::string& tensor, int axis, const std::vector<int64_t>& sizes) {
  if (sizes.size() == 1) return {tensor};
  Names parts(sizes.size());
  for (std::string& part : parts) part = NewOuter(tensor);
  before.push_back({BuiltInType("split"),
                    {{"X", {tensor}}},
                    {{"Out", parts}},
                    {{"axis", axis}, {"sections", sizes}},
                    scan.origin});
  return parts;
}

std::string ScanEditor::AtEveryStep(const std::string& tensor) {
  return Emit(before, "sequence_expand_as", {{"X", {tensor}}, {"Y", {scan.like}}});
}

OpDesc ScanEditor::AsSteps(const std::string& from, const std::string& like,
                           const std::string& to) const {
  return {"@as_steps", {{"X", {from}}, {"Like", {like}}}, {{"Out", {to}}}, {}, scan.origin};
}

std::string ScanEditor::WithLoDOf(const std::string& tensor, const std::string& like) {
  const auto gives = [&](std::string_view type) {
    const OpDesc* op = ReachingDefinition(tensor, type);
    return op != nullptr && op->Input("Like")[0] == like;
  };
  if (tensor == like || gives("@as_steps") || gives("@step_masks")) return tensor;
  return before.emplace_back(AsSteps(tensor, like, NewOuter(tensor))).Writes()[0];
}

bool ScanEditor::IsFlat(const std::string& name) const {
  const LoDTensor& shape = ShapeOf(name);
  return IsLocal(name) && !detached_.contains(name) && shape.dims().rank() > 0 &&
         shape.dims()[0] == kUnknown && shape.NumLevels() == 0;
}

bool ScanEditor::IsPure(const OpDesc& op) const {
  if (op.SubBlock() || PropertiesIn(*this, op).MayHaveSideEffects()) return false;
  const auto instance = Instantiate(op);
  const auto updates = [](const Schema::SlotSpec& slot) { return slot.Is(kUpdated); };
  const auto alone = [&](const std::string& name) { return IsLocal(name) && Writers(name) <= 1; };
  return !instance->IsRandom() && std::ranges::none_of(instance->schema().slots, updates) &&
         std::ranges::all_of(op.Writes(), alone);
}

size_t ScanEditor::Commit() {
  if (!replaced) {
    const NameSet lasting = AccessOfBlock(program, body).writes;
    scan.Prune(program, lasting);
    if (scan.outputs.empty() && lasting.empty()) {
      report().path = LoopReport::Path::kWholeBatch;
    } else {
      before.push_back(scan.Close(program));
    }
  }
  std::ranges::move(after, std::back_inserter(before));
  Ops& ops = outer_ops();
  ops.insert(ops.erase(ops.begin() + index), before.begin(), before.end());
  return before.size();
}

void EditScans(Loops& loops, const std::function<void(ScanEditor&)>& edit, int block) {
  const Ops& ops = loops.program.blocks[block].ops;
  for (size_t i = 0; i < ops.size();) {
    if (const std::optional<int> sub = ops[i].SubBlock()) EditScans(loops, edit, *sub);
    if (ops[i].type != Scan::kType) {
      ++i;
      continue;
    }
    ScanEditor editor(loops, block, i);
    edit(editor);
    i += editor.Commit();
  }
}

}  // namespace lodflow
