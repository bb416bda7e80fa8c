#include "compiler/analysis/rows.h"

#include <algorithm>
#include <array>

#include "compiler/analysis/formulas_of.h"
#include "operators/math/broadcast.h"

namespace lodflow {
namespace {

struct AxesRule {
  NameSet types;
  /// The attribute that lists the axes, if there is a choice.
  std::string attribute;
  int64_t fallback;
};

const std::vector<AxesRule>& AxesRules() {
  static const std::vector<AxesRule> rules = {
      {{"concat", "split", "stack", "unstack", "reverse", "norm", "arg_max", "arg_min"}, "axis", 0},
      {{"softmax", "log_softmax", "cumsum", "top_k_v2", "softmax_with_cross_entropy"}, "axis", -1},
      {{"top_k", "cross_entropy", "cross_entropy2"}, "", -1},
      {{"slice", "squeeze", "squeeze2"}, "axes", 0},
      {{"reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod", "reduce_all",
        "reduce_any"},
       "dim",
       0},
      {{"layer_norm"}, "begin_norm_axis", 1},
  };
  return rules;
}

}  // namespace

std::vector<int64_t> IntegersOf(const OpDesc& op, std::string_view name, int64_t fallback) {
  const Attribute* given = op.FindAttr(name);
  if (given == nullptr) return {fallback};
  return given->IsList() ? given->As<std::vector<int64_t>>() : std::vector{given->As<int64_t>()};
}

bool IsComparison(const OpDesc& op) {
  static const NameSet types = {"equal",       "not_equal",    "less_than",
                                "less_equal",  "greater_than", "greater_equal",
                                "logical_and", "logical_or",   "logical_xor"};
  return types.contains(op.type);
}

bool PairsRowWithRow(const OpDesc& op, const Operands& operands) {
  const std::array names = {op.Input("X")[0], op.Input("Y")[0]};
  const std::array dims = {operands.shape(names[0]).dims(), operands.shape(names[1]).dims()};
  const int axis = AttrOf(op, "axis", -1);
  const Alignment aligned = Align(dims[0], dims[1], axis);
  const auto fits = [&](int i, const Dims& stretched) {
    if (!operands.is_shard(names.at(i))) return stretched[0] == 1;
    return (axis == 0 || dims.at(i).rank() == stretched.rank()) && stretched[0] == dims.at(i)[0];
  };
  return fits(0, aligned.x) && fits(1, aligned.y);
}

bool WorksAcrossRows(const OpDesc& op, const Dims& x) {
  const auto rule = std::ranges::find_if(
      AxesRules(), [&](const AxesRule& r) { return r.types.contains(op.type); });
  if (rule == AxesRules().end()) return false;
  const std::vector<int64_t> axes = IntegersOf(op, rule->attribute, rule->fallback);
  const auto is_first = [&](int64_t axis) { return (axis < 0 ? axis + x.rank() : axis) <= 0; };
  return axes.empty() || std::ranges::any_of(axes, is_first) || AttrOf(op, "reduce_all", false) ||
         AttrOf(op, "flatten", false) ||
         std::ranges::any_of(IntegersOf(op, "decrease_axis", 1), is_first);
}

}  // namespace lodflow
