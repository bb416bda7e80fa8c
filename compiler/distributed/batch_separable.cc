#include "compiler/distributed/batch_separable.h"

#include <algorithm>

#include "compiler/analysis/formulas_of.h"
#include "framework/built_in.h"

namespace lodflow {
namespace {

// What else must hold of an operator, whose first input is `x`.
using Condition = std::function<bool(const OpDesc& op, const Dims& x, const Operands& operands)>;

struct Rule {
  NameSet types;
  /// The slots that hold no shards. All others must.
  NameSet common;
  Condition condition;
};

bool WithinRows(const OpDesc& op, const Dims& x, const Operands& /*operands*/) {
  return !WorksAcrossRows(op, x);
}

// The first value of an attribute is in [least, most].
Condition First(const std::string& attribute, int64_t fallback, int64_t least, int64_t most) {
  return [=](const OpDesc& op, const Dims& /*x*/, const Operands& /*operands*/) {
    const std::vector<int64_t> values = IntegersOf(op, attribute, fallback);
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
      {{"concat", "split", "stack", "unstack", "reverse", "slice", "squeeze", "squeeze2", "cumsum"},
       {},
       WithinRows},
      {{"norm", "arg_max", "arg_min", "top_k", "top_k_v2", "softmax", "log_softmax",
        "cross_entropy", "cross_entropy2", "softmax_with_cross_entropy"},
       {},
       WithinRows},
      {{"reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod", "reduce_all",
        "reduce_any"},
       {},
       WithinRows},
      {{"layer_norm"}, {"Scale", "Bias"}, WithinRows},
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
  Names shards;
  for (const auto& [slot, names] : op.inputs) {
    for (const std::string& name : names) {
      if (name == kEmptyName) continue;
      if (operands.is_shard(name) == rule.common.contains(slot)) return false;
      if (slot != "Y" && slot != "Label" && operands.is_shard(name)) shards.push_back(name);
    }
  }
  return !rule.condition ||
         (!shards.empty() && rule.condition(op, operands.shape(shards[0]).dims(), operands));
}

}  // namespace

bool IsBatchSeparable(const OpDesc& op, const Operands& operands) {
  if (!IsBuiltIn(op.type) && !FormulasOf(op)) return false;
  if (IsComparison(op) || op.type.starts_with("elementwise_") || FormulasOf(op))
    return op.Input("Y").empty() || PairsRowWithRow(op, operands);
  return std::ranges::any_of(Rules(), [&](const Rule& r) { return Follows(op, r, operands); });
}

}  // namespace lodflow
