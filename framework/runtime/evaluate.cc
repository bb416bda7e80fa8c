#include "framework/runtime/evaluate.h"

#include "framework/runtime/frame.h"
#include "platform/device_context_pool.h"

namespace lodflow {
namespace {

std::vector<int> PositionsOf(const Operator& op) {
  std::vector<int> positions;
  for (const Operator::Argument& argument : op.arguments())
    positions.push_back(argument.name.empty() ? -1 : static_cast<int>(positions.size()));
  return positions;
}

}  // namespace

void InferAlone(const Operator& op, std::vector<Variable>& arguments) {
  const std::vector<int> positions = PositionsOf(op);
  Context ctx(op, positions.data(), arguments.data());
  op.InferShape(ctx);
}

void RunAlone(const OpDesc& desc, std::unique_ptr<Operator> op, std::vector<Variable>& arguments) {
  const int count = static_cast<int>(arguments.size());
  Instruction instruction = {desc, &OperatorInfo(desc.type), std::move(op)};
  instruction.arguments = PositionsOf(*instruction.op);
  for (const bool outputs : {false, true}) {
    for (int i = 0; i < count && instruction.typed_by < 0; ++i) {
      const Schema::SlotSpec& slot = instruction.op->SlotOf(i);
      if (slot.is_output == outputs && !slot.Is(kHostValue))
        instruction.typed_by = instruction.arguments[i];
    }
  }
  Plan plan;
  plan.variables.resize(count);
  const Options options;
  const StopCondition never;
  const Batch no_feeds;
  const DeviceContextPool::Lease host = DeviceContextPool::Acquire(Place::Cpu());
  host->threads = 1;
  Frame frame(plan);
  frame.Begin(options, never, *host, *host, {}, no_feeds);
  for (int i = 0; i < count; ++i) {
    if (!instruction.op->SlotOf(i).is_output) frame[i] = arguments[i];
  }
  frame.Run({&instruction, 1});
  for (int i = 0; i < count; ++i) arguments[i] = std::move(frame[i]);
}

}  // namespace lodflow
