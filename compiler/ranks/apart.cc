#include "compiler/ranks/apart.h"

#include <algorithm>

#include "compiler/formulas_of.h"
#include "framework/built_in.h"
#include "operators/math/broadcast.h"

namespace lodflow {
namespace {

// What else must hold of an operator, whose first input is `x`.
using Condition = std::function<bool(const OpDesc& op, const Dims& x, const Operands& operands)>;

struct Rule {
  NameSet types;
  /// The slots that hold no shares. All others must.
  NameSet common;
  Condition condition;
};

std::vector<int64_t> Integers(const OpDesc& op, std::string_view name, int64_t fallback) {
  const Attribute* given = op.FindAttr(name);
  if (given == nullptr) return {fallback};
  return given->IsList() ? given->As<std::vector<int64_t>>() : std::vector{given->As<int64_t>()};
}

// The axes in an attribute do not include the first.
Condition WithinRows(const std::string& attribute, int64_t fallback) {
  return [=](const OpDesc& op, const Dims& x, const Operands& /*operands*/) {
    const std::vector<int64_t> axes = Integers(op, attribute, fallback);
    const auto inner = [&](int64_t axis) { return (axis < 0 ? axis + x.rank() : axis) > 0; };
    return !axes.empty() && std::ranges::all_of(axes, inner) && !AttrOf(op, "reduce_all", false) &&
           !AttrOf(op, "flatten", false);
  };
}

// The first value of an attribute is in [least, most].
Condition First(const std::string& attribute, int64_t fallback, int64_t least, int64_t most) {
  return [=](const OpDesc& op, const Dims& /*x*/, const Operands& /*operands*/) {
    const std::vector<int64_t> values = Integers(op, attribute, fallback);
    return !values.empty() && values[0] >= least && values[0] <= most;
  };
}

bool CutsEachRow(const OpDesc& op, const Dims& x, const Operands& operands) {
  const Dims out = operands.shape(op.Output("Out")[0]).dims();
  if (out.rank() == 0 || out[0] != kUnknown) return false;
  const int64_t before = x.With(0, 1).Product();
  const int64_t after = out.With(0, 1).Product();
  return before > 0 && after > 0 && before % after == 0;
}

bool TimesMatrix(const OpDesc& op, const Dims& x, const Operands& operands) {
  return x.rank() >= 2 && operands.shape(op.Input("Y")[0]).dims().rank() == 2 &&
         (x.rank() > 2 || !AttrOf(op, op.type == "matmul" ? "transpose_X" : "trans_x", false));
}

bool MatrixForEachRow(const OpDesc& op, const Dims& x, const Operands& operands) {
  return x.rank() > 2 && operands.shape(op.Input("Y")[0]).dims().rank() == x.rank();
}

bool TakesLoDOfY(const OpDesc& op, const Dims& /*x*/, const Operands& operands) {
  return !op.Input("Y").empty() && operands.shape(op.Input("Y")[0]).NumLevels() > 0;
}

bool IsNotNormalized(const OpDesc& op, const Dims& /*x*/, const Operands& /*operands*/) {
  return !AttrOf(op, "normalize", false);
}

bool IsNotTimeMajor(const OpDesc& op, const Dims& /*x*/, const Operands& /*operands*/) {
  return op.Input("LogitsLength").empty();
}

bool FillsRows(const OpDesc& op, const Dims& /*x*/, const Operands& /*operands*/) {
  return AttrOf(op, "input_dim_idx", 0) == 0 && AttrOf(op, "output_dim_idx", 0) == 0;
}

const std::vector<Rule>& Rules() {
  static const std::vector<Rule> rules = {
      {{"assign",
        "cast",
        "sum",
        "where",
        "print",
        "one_hot",
        "one_hot_v2",
        "logical_not",
        "clip",
        "fill_any_like",
        "fill_zeros_like",
        "fill_zeros_like2",
        "rnn_memory_helper",
        "log_loss",
        "cos_sim",
        "lstm_unit",
        "pool2d",
        "max_pool2d_with_index",
        "split_lod_tensor",
        "merge_lod_tensor",
        "slice_levels"}},
      {{"sequence_attention", "sequence_concat", "sequence_enumerate", "sequence_erase",
        "sequence_expand", "sequence_expand_as", "sequence_lengths", "sequence_pool",
        "sequence_reshape", "sequence_reverse", "sequence_scatter", "sequence_slice",
        "sequence_softmax", "sequence_unpad"}},
      {{"scale", "dropout", "label_smooth"}, {"ScaleTensor", "Seed", "PriorDist"}},
      {{"lookup_table", "lookup_table_v2", "fc", "lstm", "lstmp", "gru", "gru_unit", "prelu",
        "sequence_conv", "row_conv", "conv2d", "depthwise_conv2d", "linear_chain_crf",
        "crf_decoding"},
       {"W", "Weight", "ProjWeight", "Bias", "Alpha", "Filter", "PaddingData", "Transition"}},
      {{"mul"}, {"Y"}},
      {{"matmul", "matmul_v2"}, {"Y"}, TimesMatrix},
      {{"matmul", "matmul_v2"}, {}, MatrixForEachRow},
      {{"gather"}, {"X"}, First("axis", 0, 0, 0)},
      {{"reshape", "reshape2", "unsqueeze", "unsqueeze2", "flatten", "flatten2"}, {}, CutsEachRow},
      {{"concat", "split", "stack", "unstack", "reverse", "norm", "arg_max", "arg_min"},
       {},
       WithinRows("axis", 0)},
      {{"softmax", "log_softmax", "cumsum", "top_k", "top_k_v2", "cross_entropy", "cross_entropy2",
        "softmax_with_cross_entropy"},
       {},
       WithinRows("axis", -1)},
      {{"slice", "squeeze", "squeeze2"}, {}, WithinRows("axes", 0)},
      {{"reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod", "reduce_all",
        "reduce_any"},
       {},
       WithinRows("dim", 0)},
      {{"layer_norm"}, {"Scale", "Bias"}, WithinRows("begin_norm_axis", 1)},
      {{"transpose", "transpose2"}, {}, First("axis", -1, 0, 0)},
      {{"expand"}, {}, First("expand_times", 0, 1, 1)},
      // Without a fixed length, they pad to the longest sequence of the whole batch.
      {{"sequence_pad"}, {"PadValue"}, First("padded_length", -1, 0, INT64_MAX)},
      {{"sequence_mask"}, {}, First("maxlen", -1, 0, INT64_MAX)},
      {{"lod_reset"}, {}, TakesLoDOfY},
      {{"sigmoid_cross_entropy_with_logits"}, {}, IsNotNormalized},
      {{"warpctc"}, {}, IsNotTimeMajor},
      {{"fill_constant_batch_size_like", "gaussian_random_batch_size_like",
        "uniform_random_batch_size_like"},
       {"ValueTensor"},
       FillsRows},
  };
  return rules;
}

bool Follows(const OpDesc& op, const Rule& rule, const Operands& operands) {
  if (!rule.types.contains(op.type)) return false;
  Names shares;
  for (const auto& [slot, names] : op.inputs) {
    for (const std::string& name : names) {
      if (name == kEmptyName) continue;
      if (operands.is_share(name) == rule.common.contains(slot)) return false;
      if (slot != "Y" && slot != "Label" && operands.is_share(name)) shares.push_back(name);
    }
  }
  return !rule.condition ||
         (!shares.empty() && rule.condition(op, operands.shape(shares[0]).dims(), operands));
}

// A share's rows must lie along the first axis of the result, and anything else be stretched there.
bool PairsRowWithRow(const OpDesc& op, const Operands& operands) {
  const std::array names = {op.Input("X")[0], op.Input("Y")[0]};
  const std::array dims = {operands.shape(names[0]).dims(), operands.shape(names[1]).dims()};
  const int axis = AttrOf(op, "axis", -1);
  const Alignment aligned = Align(dims[0], dims[1], axis);
  const auto fits = [&](int i, const Dims& stretched) {
    if (!operands.is_share(names.at(i))) return stretched[0] == 1;
    return axis == 0 || dims.at(i).rank() == stretched.rank();
  };
  return fits(0, aligned.x) && fits(1, aligned.y);
}

bool IsComparison(const OpDesc& op) {
  static const NameSet types = {"equal",       "not_equal",    "less_than",
                                "less_equal",  "greater_than", "greater_equal",
                                "logical_and", "logical_or",   "logical_xor"};
  return types.contains(op.type);
}

}  // namespace

bool KeepsSequencesApart(const OpDesc& op, const Operands& operands) {
  if (!IsBuiltIn(op.type) && !FormulasOf(op)) return false;
  if (IsComparison(op) || op.type.starts_with("elementwise_") || FormulasOf(op))
    return op.Input("Y").empty() || PairsRowWithRow(op, operands);
  return std::ranges::any_of(Rules(), [&](const Rule& r) { return Follows(op, r, operands); });
}

}  // namespace lodflow
