#include "compiler/analysis/partial_evaluation.h"

#include <algorithm>

#include "framework/registry.h"
#include "framework/runtime/evaluate.h"

namespace lodflow {
namespace {

// The attribute for a slot's constants. Nothing, if they are not what the operator would take.
std::optional<Attribute> OverridingValue(const Schema::SlotSpec& slot, const Names& names,
                                         const ValueLookup& lookup) {
  std::vector<int64_t> integers;
  for (const std::string& name : names) {
    const LoDTensor* value = lookup(name);
    if (value == nullptr || !value->has_memory()) return std::nullopt;
    const bool single = !slot.overrides_list || slot.Is(kList);
    if (single ? value->numel() != 1 : value->numel() > 2 * Dims::kMaxRank) return std::nullopt;
    if (IsFloat(value->dtype())) {
      return slot.overrides_list ? std::optional<Attribute>() : ElementsAs<double>(*value)[0];
    }
    std::ranges::copy(ElementsAs<int64_t>(*value), std::back_inserter(integers));
  }
  return slot.overrides_list ? Attribute(integers) : Attribute(integers[0]);
}

std::vector<Variable> ArgumentsOf(const Operator& op, const ValueLookup& lookup) {
  std::vector<Variable> arguments(op.arguments().size());
  for (int i = 0; i < std::ssize(arguments); ++i) {
    const std::string& name = op.arguments()[i].name;
    if (op.SlotOf(i).is_output || name.empty()) continue;
    LoDTensor value = *lookup(name);
    value.Resize(value.dims().AtLeast1D());
    arguments[i].Set(std::move(value));
  }
  return arguments;
}

std::vector<int> OutputArguments(const Operator& op) {
  std::vector<int> outputs;
  for (int i = 0; i < std::ssize(op.arguments()); ++i) {
    if (op.SlotOf(i).is_output && !op.arguments()[i].name.empty()) outputs.push_back(i);
  }
  return outputs;
}

std::vector<LoDTensor> TensorsAt(const std::vector<int>& positions,
                                 const std::vector<Variable>& arguments) {
  std::vector<LoDTensor> tensors;
  tensors.reserve(positions.size());
  for (const int i : positions) tensors.push_back(arguments[i].Get<LoDTensor>());
  return tensors;
}

}  // namespace

std::unique_ptr<Operator> FoldOverrides(OpDesc& desc, const ValueLookup& lookup) {
  std::unique_ptr<Operator> op = Instantiate(desc);
  const std::vector<Schema::SlotSpec>& slots = op->schema().slots;
  bool changed = false;
  for (const Schema::SlotSpec& slot : slots) {
    const auto competes = [&](const Schema::SlotSpec& other) {
      return &other != &slot && other.size > 0 && other.overrides == slot.overrides;
    };
    if (slot.overrides.empty() || slot.size == 0 || std::ranges::any_of(slots, competes)) continue;
    if (std::optional<Attribute> value = OverridingValue(slot, desc.Input(slot.name), lookup)) {
      desc.SetAttr(slot.overrides, std::move(*value));
      std::erase_if(desc.inputs, [&](const Slot& given) { return given.name == slot.name; });
      changed = true;
    }
  }
  return changed ? Instantiate(desc) : std::move(op);
}

bool IsConstant(const Operator& op, const ValueLookup& lookup) {
  if (op.IsRandom() || op.HasSideEffects().value_or(false)) return false;
  for (int i = 0; i < std::ssize(op.arguments()); ++i) {
    const Schema::SlotSpec& slot = op.SlotOf(i);
    if (slot.Is(kSteps | kUpdated)) return false;
    if (slot.is_output || op.arguments()[i].name.empty()) continue;
    const LoDTensor* value = lookup(op.arguments()[i].name);
    if (value == nullptr || value->NumLevels() > 0) return false;
    if (!value->has_memory() && !(slot.Is(kShapeOnly) && value->numel() != kUnknown)) return false;
  }
  return true;
}

std::vector<LoDTensor> InferResults(const Operator& op, const ValueLookup& lookup) {
  std::vector<Variable> arguments = ArgumentsOf(op, lookup);
  InferAlone(op, arguments);
  std::vector<LoDTensor> results = TensorsAt(OutputArguments(op), arguments);
  for (LoDTensor& result : results) result.DropMemory();
  return results;
}

std::vector<LoDTensor> ComputeResults(const OpDesc& desc, std::unique_ptr<Operator> op,
                                      const ValueLookup& lookup) {
  std::vector<Variable> arguments = ArgumentsOf(*op, lookup);
  const std::vector<int> outputs = OutputArguments(*op);
  RunAlone(desc, std::move(op), arguments);
  return TensorsAt(outputs, arguments);
}

int64_t CountElements(const std::vector<LoDTensor>& tensors) {
  int64_t count = 0;
  for (const LoDTensor& tensor : tensors) count = AddSizes(count, tensor.numel());
  return count;
}

OpDesc ConstantOperator(const std::string& name, const Tensor& constant) {
  const Dims dims = constant.dims().AtLeast1D();
  const bool floating = IsFloat(constant.dtype());
  return {BuiltInType("assign_value"),
          {},
          {{"Out", {name}}},
          {{"shape", std::vector<int64_t>(dims.begin(), dims.end())},
           {"dtype", constant.dtype()},
           {"force_cpu", !floating},
           {"values", floating ? Attribute(ElementsAs<double>(constant))
                               : Attribute(ElementsAs<int64_t>(constant))}}};
}

}  // namespace lodflow
