#include "compiler/loops/row_wise.h"

#include <algorithm>

#include "compiler/formulas_of.h"
#include "framework/built_in.h"
#include "operators/math/broadcast.h"

namespace lodflow {
namespace {

struct Rule {
  NameSet types;
  Names rows;
  /// Slots that must be steady. Any other must be empty.
  Names weights;
  /// An attribute that lists axes, of which none may be the first.
  std::string axes;
  int64_t default_axis = 0;
};

const std::vector<Rule>& Rules() {
  static const std::vector<Rule> rules = {
      {{"assign", "cast", "sum", "one_hot", "one_hot_v2", "logical_not"}, {"X"}},
      {{"reshape", "reshape2", "unsqueeze", "unsqueeze2", "flatten", "flatten2"}, {"X"}},
      {{"mul", "matmul", "matmul_v2"}, {"X"}, {"Y"}},
      {{"fc"}, {"Input"}, {"W", "Bias"}},
      {{"lookup_table", "lookup_table_v2"}, {"Ids"}, {"W"}},
      {{"concat", "split"}, {"X"}, {}, "axis", 0},
      {{"slice"}, {"Input"}, {}, "axes", 0},
      {{"softmax", "log_softmax"}, {"X"}, {}, "axis", -1},
      {{"top_k"}, {"X"}, {}, "last axis", -1},
      {{"layer_norm"}, {"X"}, {"Scale", "Bias"}, "begin_norm_axis", 1},
      {{"reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod"},
       {"X"},
       {},
       "dim",
       0},
      {{"cross_entropy", "cross_entropy2"}, {"X", "Label"}, {}, "last axis", -1},
      {{"softmax_with_cross_entropy"}, {"Logits", "Label"}, {}, "axis", -1},
      {{"sigmoid_cross_entropy_with_logits"}, {"X", "Label"}},
      {{"where"}, {"Condition", "X", "Y"}},
      {{"lstm_unit"}, {"X", "C_prev"}},
      {{"gru_unit"}, {"Input", "HiddenPrev"}, {"Weight", "Bias"}},
  };
  return rules;
}

bool HasRows(const Surroundings& loop, const std::string& name) {
  const Dims& dims = loop.ShapeOf(name).dims();
  return !loop.IsSteady(name) && dims.rank() > 0 && dims[0] == kUnknown;
}

bool BroadcastsAlongRows(const Surroundings& loop, const OpDesc& op) {
  const std::string& x = op.Input("X")[0];
  if (op.Input("Y").empty()) return HasRows(loop, x);
  const std::string& y = op.Input("Y")[0];
  const int axis = AttrOf(op, "axis", -1);
  const Alignment dims = Align(loop.ShapeOf(x).dims(), loop.ShapeOf(y).dims(), axis);
  const auto fits = [&](const std::string& name, const Dims& aligned) {
    if (loop.IsSteady(name)) return aligned[0] == 1;
    const bool first = loop.ShapeOf(name).dims().rank() == aligned.rank() || axis == 0;
    return HasRows(loop, name) && first && aligned[0] == kUnknown;
  };
  return fits(x, dims.x) && fits(y, dims.y);
}

bool LeavesRowsApart(const Surroundings& loop, const OpDesc& op, const Rule& rule) {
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
  if (AttrOf(op, "reduce_all", false) || AttrOf(op, "normalize", false)) return false;
  if (rule.axes.empty()) return true;
  const Attribute* given = op.FindAttr(rule.axes);
  std::vector<int64_t> axes = {rule.default_axis};
  if (given != nullptr) {
    axes = given->IsList() ? given->As<std::vector<int64_t>>() : std::vector{given->As<int64_t>()};
  }
  return !axes.empty() &&
         std::ranges::all_of(axes, [&](int64_t axis) { return dims.Axis(axis) > 0; });
}

}  // namespace

bool IsRowWise(const Surroundings& loop, const OpDesc& op) {
  static const NameSet comparisons = {"less_than", "less_equal", "greater_than", "greater_equal",
                                      "equal",     "not_equal",  "logical_and",  "logical_or"};
  if (FormulasOf(op)) return BroadcastsAlongRows(loop, op);
  if (!IsBuiltIn(op.type)) return false;
  if (comparisons.contains(op.type)) return BroadcastsAlongRows(loop, op);
  const auto rule =
      std::ranges::find_if(Rules(), [&](const Rule& r) { return r.types.contains(op.type); });
  if (rule == Rules().end() || op.Input(rule->rows[0]).empty()) return false;
  for (const Slot& slot : op.inputs) {
    const bool rows = std::ranges::count(rule->rows, slot.name) > 0;
    const bool weights = std::ranges::count(rule->weights, slot.name) > 0;
    for (const std::string& name : slot.arguments) {
      if (name == kEmptyName || !(rows ? HasRows(loop, name) : weights && loop.IsSteady(name)))
        return false;
    }
  }
  return LeavesRowsApart(loop, op, *rule);
}

}  // namespace lodflow
