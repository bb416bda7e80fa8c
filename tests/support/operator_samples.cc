#include "tests/support/operator_samples.h"

#include <algorithm>

#include "api/model.h"
#include "framework/analysis/verify.h"
#include "framework/registry.h"
#include "tests/support/script.h"

namespace lodflow::test {
namespace {

bool MapsTensors(const OpDesc& op, const BlockDesc& block) {
  const auto is_tensor = [&](const std::string& name) {
    const VarDesc* var = block.FindVar(name);
    return var != nullptr && var->kind == VarDesc::Kind::kTensor && !ForwardName(name);
  };
  const auto has_memory = [](const Schema::SlotSpec& slot) {
    return slot.size > 0 && (slot.Is(kUpdated) || slot.Is(kMayBeUnset));
  };
  if (op.SubBlock() || op.Reads().empty()) return false;
  const std::unique_ptr<Operator> instance = Instantiate(op);
  return !instance->IsRandom() && std::ranges::none_of(instance->schema().slots, has_memory) &&
         std::ranges::all_of(op.Reads(), is_tensor) && std::ranges::all_of(op.Writes(), is_tensor);
}

// The program's last operator. Its own names for the arguments are those of their slots.
OperatorSample SampleOfLast(ProgramDesc program, const Case& c) {
  OperatorSample sample = {.op = program.blocks[0].ops.back()};
  sample.name = Format("{}, in the case {}", sample.op.type, c.name);
  program.blocks[0].ops.pop_back();
  const Names reads = sample.op.Reads();
  const NameSet distinct(reads.begin(), reads.end());
  const Batch values = Model(program).Run({distinct.begin(), distinct.end()})(c.feeds);
  for (const bool output : {false, true}) {
    for (Slot& slot : output ? sample.op.outputs : sample.op.inputs) {
      for (size_t i = 0; i < slot.arguments.size(); ++i) {
        if (slot.arguments[i] == kEmptyName) continue;
        std::string name = Format("{}_{}_{}", output ? "out" : "in", slot.name, i);
        std::ranges::replace(name, '@', '_');
        if (!output) sample.feeds[name] = values.at(slot.arguments[i]);
        slot.arguments[i] = name;
      }
    }
  }
  return sample;
}

void AddSamples(const Case& c, std::vector<OperatorSample>& samples) {
  ProgramDesc program = Script(c.script, c.feeds);
  for (const auto& [name, value] : c.feeds) program.blocks[0].FindVar(name)->persistable = false;
  ProgramDesc declared = program;
  Verify(declared);
  // Cutting a program short would change which block its variables belong to.
  if (program.blocks.size() > 1) return;
  for (std::vector<OpDesc>& ops = program.blocks[0].ops; !ops.empty(); ops.pop_back()) {
    if (MapsTensors(ops.back(), declared.blocks[0])) samples.push_back(SampleOfLast(program, c));
  }
}

}  // namespace

ProgramDesc OperatorSample::Program(const Batch& inputs) const {
  ProgramDesc program = Script("", inputs);
  for (const auto& [name, tensor] : inputs) {
    if (!IsFloat(tensor.dtype()) && tensor.lod().empty())
      program.blocks[0].FindVar(name)->dims = tensor.dims();
  }
  program.blocks[0].ops = {op};
  return program;
}

const std::vector<OperatorSample>& OperatorSamples() {
  static const std::vector<OperatorSample> all = [] {
    std::vector<OperatorSample> samples;
    for (const Case& c : AllCases()) Within(c.name, [&] { AddSamples(c, samples); });
    return samples;
  }();
  return all;
}

bool IsExempt(const OperatorSample& sample, Names Case::Exemptions::*question) {
  return std::ranges::any_of(AllCases(), [&](const Case& c) {
    return std::ranges::count(c.exempt.*question, sample.op.type) > 0;
  });
}

}  // namespace lodflow::test
