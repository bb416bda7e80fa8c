#include "framework/verify.h"

#include "framework/blocks.h"
#include "framework/inference.h"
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
                Join(unknown));
  LinkBlocks(program);
  DeclareVariables(program);
  EditEachOp(program, 0, [&](int /*block*/, OpDesc& op) { FillSummaries(program, op); });
  ShapeInference inference(program);
  inference.InferBlock(0);
  inference.FillDeclarations(program);
}

}  // namespace lodflow
