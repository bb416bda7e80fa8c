#include "compiler/training/accumulation.h"

#include <algorithm>

#include "compiler/analysis/properties.h"
#include "compiler/training/append_op.h"
#include "framework/analysis/use_def.h"
#include "framework/gradient.h"

namespace lodflow {
namespace {

constexpr std::string_view kTotalPrefix = "@total@";

std::string WeightOf(const std::string& sum) { return sum + "@weight"; }
std::string GradientTotalOf(const std::string& parameter) {
  return Format("{}@{}", kTotalPrefix, parameter);
}
// If that is sparse, it has only the rows of these ids.
std::string IdsOf(const std::string& total) { return total + "@ids"; }

std::string AppendSum(BlockDesc& block, const std::string& rows) {
  return AppendOp(block, "reduce_sum", {{"X", {rows}}}, {{"reduce_all", true}});
}

std::string AppendCast(BlockDesc& block, const std::string& x, DataType type = DataType::kFloat64) {
  return AppendOp(block, "cast", {{"X", {x}}}, {{"out_dtype", type}});
}

class LossAnalysis {
 public:
  LossAnalysis(const ProgramDesc& program, const Names& trainable)
      : use_def_(program), reached_(trainable.begin(), trainable.end()) {
    for (size_t i = 0; i < program.blocks[0].ops.size(); ++i) {
      const Access& access = use_def_.AccessAt({0, i});
      if (std::ranges::none_of(access.reads, [&](const auto& name) { return IsReached(name); }))
        continue;
      for (const std::string& name : access.writes) {
        const Tensor* value = TensorOf(name);
        if (value == nullptr || IsFloat(value->dtype())) reached_.insert(name);
      }
    }
  }

  bool IsReached(const std::string& name) const { return reached_.contains(name); }
  const Tensor* TensorOf(const std::string& name) const {
    const Variable& value = use_def_.ValueOf(0, name);
    return value.Holds<Tensor>() ? &value.Get<Tensor>() : nullptr;
  }
  bool HasRows(const std::string& name) const {
    return TensorOf(name) == nullptr || TensorOf(name)->dims().Product() == kUnknown;
  }

  // Adds the indices of the sums and means through which a value takes the batch.
  void FindSums(const std::string& name, size_t before, std::set<size_t>& sums) {
    const std::optional<size_t> writer = use_def_.ReachingDefinition(name, {0, before});
    if (!writer || !seen_.insert(*writer).second) return;
    const OpDesc& op = use_def_.OpAt({0, *writer});
    const NameSet& reads = use_def_.AccessAt({0, *writer}).reads;
    if (std::ranges::none_of(reads, [&](const auto& read) { return HasRows(read); })) {
      for (const std::string& read : reads) FindSums(read, *writer, sums);
      return;
    }
    const bool adds = op.type == "mean" || op.type == "reduce_mean" || op.type == "reduce_sum";
    LODFLOW_CHECK(adds && TensorOf(name)->numel() == 1,
                  "it takes the rows of a batch through {}, which is no sum or mean of them all",
                  op.Where());
    sums.insert(*writer);
    ExpectNoReduction(op.Input("X")[0], *writer);
  }

 private:
  // As in Σ (x w / Σ w), which each batch would compute from its own rows.
  void ExpectNoReduction(const std::string& rows, size_t before) {
    std::vector<std::pair<std::string, size_t>> waiting = {{rows, before}};
    while (!waiting.empty()) {
      const auto [name, end] = waiting.back();
      waiting.pop_back();
      const std::optional<size_t> writer = use_def_.ReachingDefinition(name, {0, end});
      if (!writer || !checked_.insert(*writer).second) continue;
      const OpDesc& op = use_def_.OpAt({0, *writer});
      const bool reduces = op.type == "mean" || op.type.starts_with("reduce_");
      LODFLOW_CHECK(!reduces || HasRows(name) || !HasRows(op.Input("X")[0]),
                    "its rows depend on all of the batch, through {}; divide after the sum",
                    op.Where());
      for (const std::string& read : use_def_.AccessAt({0, *writer}).reads)
        waiting.emplace_back(read, *writer);
    }
  }

  const UseDef use_def_;
  NameSet reached_;
  std::set<size_t> seen_;
  std::set<size_t> checked_;
};

NameSet TablesOf(const ProgramDesc& program) {
  NameSet tables;
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    if (const std::optional<std::string> table = SparseInputOf(op)) tables.insert(*table);
  });
  return tables;
}

void DeclareGradientTotals(BlockDesc& block, const Names& trainable, const NameSet& fed) {
  for (const std::string& name : trainable) {
    const std::string feed = GradientTotalOf(name);
    if (!fed.contains(feed)) continue;
    const VarDesc parameter = *block.FindVar(name);
    const bool is_table = fed.contains(IdsOf(feed));
    block.AddVar({feed, VarDesc::Kind::kTensor, parameter.dtype,
                  is_table ? parameter.dims.With(0, kUnknown) : parameter.dims});
    if (is_table) block.AddVar({IdsOf(feed), VarDesc::Kind::kTensor, DataType::kInt64, {kUnknown}});
  }
}

// Σ weight × sum. The weights are handed on as they are.
std::string AppendWeightedSum(BlockDesc& block, Totals& totals) {
  Names terms;
  for (const std::string& sum : totals.differentiable) {
    const std::string weight = WeightOf(sum);
    block.AddVar({weight, VarDesc::Kind::kTensor, DataType::kFloat64, {1}});
    totals.next[weight] = weight;
    terms.push_back(AppendOp(block, "elementwise_mul",
                             {{"X", {AppendCast(block, totals.next.at(sum))}}, {"Y", {weight}}}));
  }
  return AppendOp(block, "sum", {{"X", terms}});
}

// ∂loss/∂sum. Each rank differentiates only its share of the loss.
std::string AppendWeight(BlockDesc& block, const std::string& sum, int ranks) {
  return AppendOp(block, "scale", {{"X", {AppendCast(block, GradientName(sum))}}},
                  {{"scale", ranks}});
}

void AddEarlierGradient(BlockDesc& block, const std::string& parameter, bool is_table,
                        const std::string& weight) {
  const std::string gradient = GradientName(parameter);
  std::string earlier = GradientTotalOf(parameter);
  if (is_table) {
    earlier = AppendOp(block, "@join_rows",
                       {{"Values", {earlier}}, {"Ids", {IdsOf(earlier)}}, {"Table", {parameter}}});
  }
  if (!weight.empty())
    earlier = AppendOp(block, "@scale_gradient", {{"X", {earlier}}, {"Factor", {weight}}});
  block.ops.push_back(SumOp({gradient, earlier}, gradient));
  // Later passes count on a gradient to end as backward ends it.
  block.ops.push_back(CompleteGradientOp(gradient, parameter, gradient));
}

}  // namespace

bool IsTotal(std::string_view feed) { return feed.starts_with(kTotalPrefix); }

std::string AccumulateLoss(ProgramDesc& program, const std::string& loss, const Names& trainable,
                           Totals& totals) {
  BlockDesc& block = program.blocks[0];
  totals.loss = AppendSum(block, loss);
  const ProgramDesc before = program;
  LossAnalysis analysis(before, trainable);
  std::set<size_t> sums;
  analysis.FindSums(totals.loss, block.ops.size(), sums);

  const auto with_earlier = [&](std::string own, DataType type, bool differentiable) {
    const std::string feed = Format("{}{}", kTotalPrefix, totals.next.size());
    if (totals.fed.contains(feed)) {
      block.AddVar({feed, VarDesc::Kind::kTensor, type, {1}});
      own = AppendOp(block, "elementwise_add", {{"X", {own}}, {"Y", {feed}}});
    }
    if (differentiable) totals.differentiable.push_back(feed);
    return totals.next[feed] = own;
  };
  block.ops.clear();
  for (size_t i = 0; i < before.blocks[0].ops.size(); ++i) {
    const OpDesc& op = before.blocks[0].ops[i];
    if (!sums.contains(i)) {
      block.ops.push_back(op);
      continue;
    }
    const std::string &rows = op.Input("X")[0], &out = op.Output("Out")[0];
    const Tensor& result = *analysis.TensorOf(out);
    const DataType type = result.dtype();
    const std::string terms =
        analysis.TensorOf(rows)->dtype() == type ? rows : AppendCast(block, rows, type);
    std::string total = with_earlier(AppendSum(block, terms), type, analysis.IsReached(out));
    if (op.type != "reduce_sum") {
      const std::string ones = AppendOp(block, "fill_any_like", {{"X", {terms}}}, {{"value", 1.0}});
      const std::string count = with_earlier(AppendSum(block, ones), type, false);
      total = AppendOp(block, "elementwise_div", {{"X", {total}}, {"Y", {count}}});
    }
    const std::vector<int64_t> shape(result.dims().AtLeast1D().rank(), 1);
    block.ops.push_back(
        {BuiltInType("reshape"), {{"X", {total}}}, {{"Out", {out}}}, {{"shape", shape}}});
  }
  LODFLOW_CHECK(
      !totals.differentiable.empty(),
      "no trainable parameter reaches it through a sum or mean over an open number of rows");
  DeclareGradientTotals(block, trainable, totals.fed);
  const std::string first = totals.differentiable[0];
  const std::string part = totals.fed.contains(WeightOf(first)) ? AppendWeightedSum(block, totals)
                                                                : totals.next.at(first);
  return totals.part == Accumulation::kEarlierBatch ? part : totals.loss;
}

void AccumulateGradients(ProgramDesc& program, const Names& trained, int ranks, Totals& totals) {
  BlockDesc& block = program.blocks[0];
  if (totals.part == Accumulation::kSums) return;
  if (totals.part == Accumulation::kWeights) {
    totals.next.clear();
    for (const std::string& sum : totals.differentiable)
      totals.next[WeightOf(sum)] = AppendWeight(block, sum, ranks);
    return;
  }
  const bool is_last = totals.part == Accumulation::kLastBatch;
  const std::string weight = is_last && totals.differentiable.size() == 1
                                 ? AppendWeight(block, totals.differentiable[0], ranks)
                                 : "";
  const NameSet tables = TablesOf(program);
  for (const std::string& name : trained) {
    const std::string feed = GradientTotalOf(name);
    if (totals.fed.contains(feed)) AddEarlierGradient(block, name, tables.contains(name), weight);
    if (is_last) continue;
    std::string& total = totals.next[feed] = GradientName(name);
    if (!tables.contains(name)) continue;
    totals.next[IdsOf(feed)] = AppendOp(block, "@row_ids", {{"X", {total}}});
    total = AppendOp(block, "get_tensor_from_selected_rows", {{"X", {total}}});
  }
}

}  // namespace lodflow
