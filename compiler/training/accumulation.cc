#include "compiler/training/accumulation.h"

#include <algorithm>

#include "framework/analysis/use_def.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

constexpr std::string_view kTotalPrefix = "@total@";

std::string Append(BlockDesc& block, std::string_view type, std::vector<Slot> inputs,
                   OpDesc::Attributes attrs = {}) {
  std::string out = block.AddVar({Format("@accumulation@{}", block.vars().size())}).name;
  block.ops.push_back({BuiltInType(type), std::move(inputs), {{"Out", {out}}}, std::move(attrs)});
  return out;
}

std::string AppendSum(BlockDesc& block, const std::string& rows) {
  return Append(block, "reduce_sum", {{"X", {rows}}}, {{"reduce_all", true}});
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

}  // namespace

bool IsTotal(std::string_view feed) { return feed.starts_with(kTotalPrefix); }

Totals AccumulateLoss(ProgramDesc& program, const std::string& loss, const Names& trainable,
                      const NameSet& fed) {
  BlockDesc& block = program.blocks[0];
  Totals totals = {.loss = AppendSum(block, loss)};
  const ProgramDesc before = program;
  LossAnalysis analysis(before, trainable);
  std::set<size_t> sums;
  analysis.FindSums(totals.loss, block.ops.size(), sums);

  const auto with_earlier = [&](std::string own, DataType type, bool differentiable) {
    const std::string feed = Format("{}{}", kTotalPrefix, totals.next.size());
    if (fed.contains(feed)) {
      block.AddVar({feed, VarDesc::Kind::kTensor, type, {1}});
      own = Append(block, "elementwise_add", {{"X", {own}}, {"Y", {feed}}});
    }
    if (differentiable) {
      LODFLOW_CHECK(totals.differentiable.empty(),
                    "it has several sums or means of the batch; add up their rows first");
      totals.differentiable = own;
      if (fed.contains(feed)) totals.earlier = feed;
    }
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
    const std::string terms = analysis.TensorOf(rows)->dtype() == type
                                  ? rows
                                  : Append(block, "cast", {{"X", {rows}}}, {{"out_dtype", type}});
    std::string total = with_earlier(AppendSum(block, terms), type, analysis.IsReached(out));
    if (op.type != "reduce_sum") {
      const std::string ones = Append(block, "fill_any_like", {{"X", {terms}}}, {{"value", 1.0}});
      const std::string count = with_earlier(AppendSum(block, ones), type, false);
      total = Append(block, "elementwise_div", {{"X", {total}}, {"Y", {count}}});
    }
    const std::vector<int64_t> shape(result.dims().AtLeast1D().rank(), 1);
    block.ops.push_back(
        {BuiltInType("reshape"), {{"X", {total}}}, {{"Out", {out}}}, {{"shape", shape}}});
  }
  LODFLOW_CHECK(
      !totals.differentiable.empty(),
      "no trainable parameter reaches it through a sum or mean over an open number of rows");
  return totals;
}

void AccumulateGradients(ProgramDesc& program, const Names& trained, const NameSet& fed,
                         Accumulation accumulation, Totals& totals) {
  BlockDesc& block = program.blocks[0];
  std::string weight;
  if (accumulation == Accumulation::kLastBatch) {
    weight = Append(block, "cast", {{"X", {GradientName(totals.earlier)}}},
                    {{"out_dtype", DataType::kFloat64}});
  }
  for (const std::string& name : trained) {
    const std::string feed = Format("{}@{}", kTotalPrefix, name), gradient = GradientName(name);
    totals.next[feed] = gradient;
    if (!fed.contains(feed)) continue;
    const VarDesc parameter = *block.FindVar(name);
    block.AddVar({feed, VarDesc::Kind::kTensor, parameter.dtype, parameter.dims});
    const std::string earlier =
        weight.empty() ? feed
                       : Append(block, "@scale_gradient", {{"X", {feed}}, {"Factor", {weight}}});
    block.ops.push_back({BuiltInType("elementwise_add"),
                         {{"X", {gradient}}, {"Y", {earlier}}},
                         {{"Out", {gradient}}}});
  }
}

}  // namespace lodflow
