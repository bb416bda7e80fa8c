#include "framework/analysis/verify.h"

#include <algorithm>
#include <map>

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/analysis/state.h"
#include "framework/analysis/suggestion.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

// Fluid needs the lists of what a block reads and writes.
void FillSummaries(const ProgramDesc& program, OpDesc& op) {
  if (!op.SubBlock()) return;
  const auto instance = Instantiate(op);
  LODFLOW_CHECK(std::ranges::any_of(instance->schema().slots,
                                    [](const Schema::SlotSpec& slot) { return slot.Is(kSteps); }),
                "{}: this operator runs no sub_block", op.Where());
  if (program.blocks[*op.SubBlock()].forward >= 0) return;
  const Access access = AccessOfBlock(program, *op.SubBlock());
  for (const Schema::SlotSpec& slot : instance->schema().slots) {
    if (!slot.Is(kSummary)) continue;
    if (slot.is_output && op.Output(slot.name).empty()) {
      op.SetOutput(slot.name, {access.writes.begin(), access.writes.end()});
    } else if (!slot.is_output && op.Input(slot.name).empty()) {
      op.SetInput(slot.name, {access.reads_first.begin(), access.reads_first.end()});
    }
  }
}

// Fluid needs feed and fetch operators to name a holder variable and a column.
void FillHolders(BlockDesc& block) {
  std::map<std::string, int> columns;
  for (OpDesc& op : block.ops) {
    if (!op.IsFeedOrFetch()) continue;
    const bool feed = op.type == "feed";
    const int column = columns[op.type]++;
    if (op.FindAttr("col") == nullptr) op.SetAttr("col", column);
    if (feed && op.Input("X").empty()) op.SetInput("X", {"feed"});
    if (!feed && op.Output("Out").empty()) op.SetOutput("Out", {"fetch"});
    const std::string& name = feed ? op.Input("X")[0] : op.Output("Out")[0];
    VarDesc& holder = block.FindVar(name) ? *block.FindVar(name) : block.AddVar({name});
    if (holder.kind != VarDesc::Kind::kUnspecified) continue;
    holder.kind = feed ? VarDesc::Kind::kFeedList : VarDesc::Kind::kFetchList;
    holder.persistable = true;
  }
}

// Operators and passes then know an absent input in one form only.
void DropAbsentInputs(OpDesc& op) {
  if (op.IsFeedOrFetch()) return;
  for (Slot& slot : op.inputs) {
    if (slot.arguments.size() != 1 || slot.arguments[0] != kEmptyName) continue;
    const auto instance = Instantiate(op);
    const Schema::SlotSpec* spec = instance->schema().FindSlot(slot.name, false);
    if (spec != nullptr && spec->Is(kOptional) && !spec->Is(kList)) slot.arguments.clear();
  }
}

// A program may update the state itself, as older ones do with Adam's powers. An output that it
// leaves out has the name "@Slot@..." once it has been saved.
void ConnectState(ProgramDesc& program) {
  NameSet written;
  EditEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    for (const std::string& name : op.Writes()) written.insert(name);
  });
  EditEachOp(program, 0, [&](int block, OpDesc& op) {
    if (op.IsFeedOrFetch() || op.IsFluids()) return;
    for (const auto& [slot, parameter] : StateOf(program, block, op)) {
      const Names& named = op.Output(slot);
      const bool left_out = named.empty() || named[0].starts_with(Format("@{}@", slot));
      if (left_out && !written.contains(parameter)) op.SetOutput(slot, {parameter});
    }
  });
}

// Fluid gives its operators many attributes that mean nothing here, so an unknown one is no error.
void WarnOfMisspeltAttributes(const ProgramDesc& program, const OpDesc& op) {
  if (op.IsFeedOrFetch() || op.attrs.empty() || op.IsFluids()) return;
  const auto instance = Instantiate(op);
  Names known;
  for (const Schema::AttrSpec& attr : instance->schema().attrs) known.push_back(attr.name);
  for (const auto& [name, value] : op.attrs) {
    if (std::ranges::count(known, name) != 0) continue;
    const std::string meant = NearestName(name, known);
    if (meant.empty() || op.FindAttr(meant) != nullptr) continue;
    Warn(Format("{}{}{}: the attribute '{}' is unknown, and ignored; did you mean '{}'?",
                program.file, program.file.empty() ? "" : ": ", op.Where(), name, meant));
  }
}

std::string WithSuggestions(const NameSet& unknown) {
  const Names known = OperatorTypes();
  Names described;
  for (const std::string& type : unknown) {
    const std::string meant = NearestName(type, known);
    described.push_back(meant.empty() ? type : Format("{} (did you mean '{}'?)", type, meant));
  }
  return Join(described);
}

}  // namespace

NameSet UnknownOperators(const ProgramDesc& program) {
  NameSet unknown;
  for (const BlockDesc& block : program.blocks) {
    for (const OpDesc& op : block.ops) {
      if (!op.IsFeedOrFetch() && FindOperator(op.type) == nullptr) unknown.insert(op.type);
    }
  }
  return unknown;
}

void Verify(ProgramDesc& program) {
  const NameSet unknown = UnknownOperators(program);
  LODFLOW_CHECK(unknown.empty(), "the program needs operators that lodflow does not have: {}",
                WithSuggestions(unknown));
  for (const BlockDesc& block : program.blocks) {
    for (const OpDesc& op : block.ops) {
      LODFLOW_CHECK(!IsInternal(op.type),
                    "the operator '{}' is internal to lodflow, and a program cannot use it",
                    op.type);
    }
  }
  LinkBlocks(program);
  EditEachOp(program, 0, [](int /*block*/, OpDesc& op) { DropAbsentInputs(op); });
  ConnectState(program);
  FillHolders(program.blocks[0]);
  DeclareVariables(program);
  EditEachOp(program, 0, [&](int /*block*/, OpDesc& op) { FillSummaries(program, op); });
  ForEachOp(program, 0,
            [&](int /*block*/, const OpDesc& op) { WarnOfMisspeltAttributes(program, op); });
  ShapeInference::FillDeclarations(program);
}

}  // namespace lodflow
