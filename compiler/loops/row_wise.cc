#include "compiler/loops/row_wise.h"

#include <algorithm>

#include "compiler/analysis/formulas_of.h"
#include "compiler/analysis/rows.h"
#include "framework/built_in.h"

namespace lodflow {
namespace {

struct Rule {
  NameSet types;
  Names rows;
  /// Slots that must be loop-invariant. Any other must be empty.
  Names weights;
};

const std::vector<Rule>& Rules() {
  static const std::vector<Rule> rules = {
      {{"assign", "cast", "sum", "one_hot", "one_hot_v2", "logical_not"}, {"X"}},
      {{"reshape", "reshape2", "unsqueeze", "unsqueeze2", "flatten", "flatten2"}, {"X"}},
      {{"mul", "matmul", "matmul_v2"}, {"X"}, {"Y"}},
      {{"fc"}, {"Input"}, {"W", "Bias"}},
      {{"lookup_table", "lookup_table_v2"}, {"Ids"}, {"W"}},
      {{"concat", "split", "softmax", "log_softmax", "top_k"}, {"X"}},
      {{"slice"}, {"Input"}},
      {{"layer_norm"}, {"X"}, {"Scale", "Bias"}},
      {{"reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod"}, {"X"}},
      {{"cross_entropy", "cross_entropy2", "sigmoid_cross_entropy_with_logits"}, {"X", "Label"}},
      {{"softmax_with_cross_entropy"}, {"Logits", "Label"}},
      {{"where"}, {"Condition", "X", "Y"}},
      {{"lstm_unit"}, {"X", "C_prev"}},
      {{"gru_unit"}, {"Input", "HiddenPrev"}, {"Weight", "Bias"}},
  };
  return rules;
}

bool HasRows(const LoopContext& loop, const std::string& name) {
  const Dims& dims = loop.ShapeOf(name).dims();
  return !loop.IsInvariant(name) && dims.rank() > 0 && dims[0] == kUnknown;
}

bool BroadcastsAlongRows(const LoopContext& loop, const OpDesc& op) {
  if (op.Input("Y").empty()) return HasRows(loop, op.Input("X")[0]);
  const auto fits = [&](const std::string& name) {
    return loop.IsInvariant(name) || HasRows(loop, name);
  };
  return fits(op.Input("X")[0]) && fits(op.Input("Y")[0]) &&
         PairsRowWithRow(op, {[&](const std::string& name) { return !loop.IsInvariant(name); },
                              [&](const std::string& name) { return loop.ShapeOf(name); }});
}

// The statistics of a layer_norm may have several rows for each of X's.
bool MultipliesRows(const LoopContext& loop, const OpDesc& op, const Dims& dims) {
  const auto is_read = [&](const std::string& name) { return loop.IsRead(name); };
  return op.type == "layer_norm" &&
         dims.Product(1, dims.Axis(AttrOf(op, "begin_norm_axis", 1))) != 1 &&
         (std::ranges::any_of(op.Output("Mean"), is_read) ||
          std::ranges::any_of(op.Output("Variance"), is_read));
}

bool IsRowSeparable(const LoopContext& loop, const OpDesc& op, const Rule& rule) {
  const Dims& dims = loop.ShapeOf(op.Input(rule.rows[0])[0]).dims();
  if (op.type.starts_with("matmul")) {
    return dims.rank() >= 2 && loop.ShapeOf(op.Input("Y")[0]).dims().rank() == 2 &&
           !AttrOf(op, op.type == "matmul" ? "transpose_X" : "trans_x", false);
  }
  if (rule.types.contains("reshape")) {
    const Dims& out = loop.ShapeOf(op.Output("Out")[0]).dims();
    const int64_t size = dims.With(0, 1).Product();
    return out.rank() > 0 && out[0] == kUnknown && size > 0 && out.With(0, 1).Product() == size;
  }
  return !WorksAcrossRows(op, dims) && !MultipliesRows(loop, op, dims) &&
         !AttrOf(op, "normalize", false);
}

}  // namespace

bool IsRowWise(const LoopContext& loop, const OpDesc& op) {
  if (FormulasOf(op)) return BroadcastsAlongRows(loop, op);
  if (!IsBuiltIn(op.type)) return false;
  if (IsComparison(op)) return BroadcastsAlongRows(loop, op);
  const auto rule =
      std::ranges::find_if(Rules(), [&](const Rule& r) { return r.types.contains(op.type); });
  if (rule == Rules().end() || op.Input(rule->rows[0]).empty()) return false;
  for (const Slot& slot : op.inputs) {
    const bool rows = std::ranges::count(rule->rows, slot.name) > 0;
    const bool weights = std::ranges::count(rule->weights, slot.name) > 0;
    for (const std::string& name : slot.arguments) {
      if (name == kEmptyName || !(rows ? HasRows(loop, name) : weights && loop.IsInvariant(name)))
        return false;
    }
  }
  const auto has_rows = [&](const std::string& name) { return HasRows(loop, name); };
  return std::ranges::any_of(op.Writes(), has_rows) && IsRowSeparable(loop, op, *rule);
}

}  // namespace lodflow
