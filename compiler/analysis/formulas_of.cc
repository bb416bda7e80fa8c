#include "compiler/analysis/formulas_of.h"

#include <algorithm>

#include "framework/registry.h"

namespace lodflow {
namespace {

bool IsUnusedOrPlain(const Schema::SlotSpec& slot) {
  if (slot.size == 0) return true;
  return slot.flags == 0 &&
         (slot.is_output ? slot.name == "Out" : slot.name == "X" || slot.name == "Y");
}

// Built-in operators are known to follow their formulas, unless a plug-in replaces the gradient.
bool FollowsItsFormulas(const std::string& type, const Operator& op, const Formulas& formulas) {
  const OpInfo& info = OperatorInfo(type);
  const OpInfo* gradient = FindOperator(type + "_grad");
  if (info.built_in) return gradient == nullptr || gradient->built_in;
  return formulas.described != nullptr && typeid(op) == *formulas.described &&
         (info.gradient == PlainGradient || info.gradient == NoGradient);
}

}  // namespace

std::optional<Formulas> FormulasOf(const OpDesc& op) {
  const OpInfo* info = FindOperator(op.type);
  if (info == nullptr || op.Input("X").size() != 1 || op.SubBlock()) return std::nullopt;
  const std::unique_ptr<Operator> instance = Instantiate(op);
  const auto* elementwise = dynamic_cast<const HasFormulas*>(instance.get());
  if (elementwise == nullptr || !std::ranges::all_of(instance->schema().slots, IsUnusedOrPlain)) {
    return std::nullopt;
  }
  std::optional<Formulas> formulas = elementwise->formulas();
  if (!formulas || !FollowsItsFormulas(op.type, *instance, *formulas)) return std::nullopt;
  if (info->gradient == NoGradient) {
    formulas->derivatives.clear();
  } else if (formulas->derivatives.empty()) {
    return std::nullopt;
  }
  return formulas;
}

}  // namespace lodflow
