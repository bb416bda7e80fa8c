#include "compiler/training/accumulation.h"

#include <utility>

#include "compiler/analysis/properties.h"
#include "compiler/training/append_op.h"
#include "compiler/training/loss_sums.h"
#include "compiler/training/optimizers.h"
#include "framework/analysis/blocks.h"
#include "framework/gradient.h"

namespace lodflow {
namespace {

constexpr std::string_view kTotalPrefix = "@total@";

std::string CotangentOf(const std::string& sum) { return sum + "@cotangent"; }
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

// Σ cotangent × sum. The cotangents are handed on as they are.
std::string AppendLinearization(BlockDesc& block, Totals& totals) {
  Names terms;
  for (const std::string& sum : totals.differentiable) {
    const std::string cotangent = CotangentOf(sum);
    block.AddVar({cotangent, VarDesc::Kind::kTensor, DataType::kFloat64, {1}});
    totals.next[cotangent] = cotangent;
    terms.push_back(
        AppendOp(block, "elementwise_mul",
                 {{"X", {AppendCast(block, totals.next.at(sum))}}, {"Y", {cotangent}}}));
  }
  return AppendOp(block, "sum", {{"X", terms}});
}

// ∂loss/∂sum. Each rank differentiates only its share of the loss.
std::string AppendCotangent(BlockDesc& block, const std::string& sum, int ranks) {
  return AppendOp(block, "scale", {{"X", {AppendCast(block, GradientName(sum))}}},
                  {{"scale", ranks}});
}

void AddEarlierGradient(BlockDesc& block, const std::string& parameter, bool is_table,
                        const std::string& cotangent) {
  const std::string gradient = GradientName(parameter);
  std::string earlier = GradientTotalOf(parameter);
  if (is_table) {
    earlier = AppendOp(block, "@join_rows",
                       {{"Values", {earlier}}, {"Ids", {IdsOf(earlier)}}, {"Table", {parameter}}});
  }
  if (!cotangent.empty())
    earlier = AppendOp(block, "@scale_gradient", {{"X", {earlier}}, {"Factor", {cotangent}}});
  block.ops.push_back(SumOp({gradient, earlier}, gradient));
  // Later passes count on a gradient to end as backward ends it.
  block.ops.push_back(CompleteGradientOp(gradient, parameter, gradient));
}

}  // namespace

bool IsTotal(std::string_view feed) { return feed.starts_with(kTotalPrefix); }

std::string AccumulateLoss(ProgramDesc& program, const std::string& loss, const Names& feeds,
                           const Optimizer& optimizer, Totals& totals) {
  BlockDesc& block = program.blocks[0];
  totals.loss = AppendSum(block, loss);
  const auto [sums, constants] = FindLossSums(program, totals.loss, feeds, optimizer);
  totals.constants = constants;

  const auto with_earlier = [&](std::string own, DataType type, bool differentiable) {
    const std::string feed = Format("{}{}", kTotalPrefix, totals.next.size());
    if (totals.fed.contains(feed)) {
      block.AddVar({feed, VarDesc::Kind::kTensor, type, {1}});
      own = AppendOp(block, "elementwise_add", {{"X", {own}}, {"Y", {feed}}});
    }
    if (differentiable) totals.differentiable.push_back(feed);
    return totals.next[feed] = own;
  };
  const std::vector<OpDesc> ops = std::exchange(block.ops, {});
  for (size_t i = 0; i < ops.size(); ++i) {
    const OpDesc& op = ops[i];
    if (!sums.contains(i)) {
      block.ops.push_back(op);
      continue;
    }
    const std::string &rows = op.Input("X")[0], &out = op.Output("Out")[0];
    const LossSums::Sum& sum = sums.at(i);
    const DataType type = sum.result.dtype();
    const std::string terms = sum.input_type == type ? rows : AppendCast(block, rows, type);
    std::string total = with_earlier(AppendSum(block, terms), type, sum.differentiable);
    if (op.type != "reduce_sum") {
      const std::string ones = AppendOp(block, "fill_any_like", {{"X", {terms}}}, {{"value", 1.0}});
      const std::string count = with_earlier(AppendSum(block, ones), type, false);
      total = AppendOp(block, "elementwise_div", {{"X", {total}}, {"Y", {count}}});
    }
    const std::vector<int64_t> shape(sum.result.dims().AtLeast1D().rank(), 1);
    block.ops.push_back(
        {BuiltInType("reshape"), {{"X", {total}}}, {{"Out", {out}}}, {{"shape", shape}}});
  }
  LODFLOW_CHECK(
      !totals.differentiable.empty(),
      "no trainable parameter reaches it through a sum or mean over an open number of rows");
  DeclareGradientTotals(block, TrainableParameters(program, optimizer), totals.fed);
  const std::string first = totals.differentiable[0];
  const std::string part = totals.fed.contains(CotangentOf(first))
                               ? AppendLinearization(block, totals)
                               : totals.next.at(first);
  return totals.part == Accumulation::kEarlier ? part : totals.loss;
}

void AccumulateGradients(ProgramDesc& program, const Names& trained, int ranks, Totals& totals) {
  BlockDesc& block = program.blocks[0];
  if (totals.part == Accumulation::kSums) return;
  if (totals.part == Accumulation::kCotangents) {
    totals.next.clear();
    for (const std::string& sum : totals.differentiable)
      totals.next[CotangentOf(sum)] = AppendCotangent(block, sum, ranks);
    return;
  }
  const bool is_last = totals.part == Accumulation::kLast;
  const std::string cotangent = is_last && totals.differentiable.size() == 1
                                    ? AppendCotangent(block, totals.differentiable[0], ranks)
                                    : "";
  const NameSet tables = TablesOf(program);
  for (const std::string& name : trained) {
    const std::string feed = GradientTotalOf(name);
    if (totals.fed.contains(feed))
      AddEarlierGradient(block, name, tables.contains(name), cotangent);
    if (is_last) continue;
    std::string& total = totals.next[feed] = GradientName(name);
    if (!tables.contains(name)) continue;
    totals.next[IdsOf(feed)] = AppendOp(block, "@row_ids", {{"X", {total}}});
    total = AppendOp(block, "get_tensor_from_selected_rows", {{"X", {total}}});
  }
}

}  // namespace lodflow
