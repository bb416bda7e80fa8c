#include "compiler/training/loss_sums.h"

#include <algorithm>

#include "compiler/analysis/sharding.h"
#include "compiler/training/optimizers.h"
#include "framework/analysis/dead_code.h"

namespace lodflow {
namespace {

class LossAnalysis {
 public:
  LossAnalysis(const ProgramDesc& program, const Names& feeds, const Optimizer& optimizer)
      : use_def_(program), feeds_(feeds), assumes_(optimizer.assume_separable) {
    for (const std::string& name : TrainableParameters(program, optimizer)) reached_.insert(name);
    ShardingAnalysis sharding(program, Examples(), Cut::kGiven);
    for (size_t i = 0; i < program.blocks[0].ops.size(); ++i) {
      const Access& access = use_def_.AccessAt({0, i});
      for (const std::string& name : access.reads) {
        if (HasRows(name) && sharding.Of(name).kind != Sharding::kReplicated)
          rows_[i] = sharding.Of(name);
      }
      sharding.Follow(0, use_def_.OpAt({0, i}));
      MarkReached(access);
    }
  }

  // Goes back from the value that a variable has before an operator.
  void Find(const std::string& name, size_t before, LossSums& found) {
    const std::optional<size_t> writer = use_def_.ReachingDefinition(name, {0, before});
    if (!writer && IsFed(name)) found.constants.insert(name);
    if (!writer || !seen_.insert(*writer).second) return;
    if (rows_.contains(*writer)) {
      found.sums.emplace(*writer, SumAt(*writer, name));
      return;
    }
    for (const std::string& read : use_def_.AccessAt({0, *writer}).reads)
      Find(read, *writer, found);
  }

  // A sum becomes a running total, which is of no use to the rows of a micro-batch.
  void ExpectNoneNested(const LossSums& found) const {
    NameSet terms;
    for (const auto& [index, sum] : found.sums)
      terms.insert(use_def_.OpAt({0, index}).Input("X")[0]);
    const LiveOperators before_sums(use_def_, terms, LiveOperators::Keep::kReachingDefinitions);
    for (const auto& [index, sum] : found.sums) {
      LODFLOW_CHECK(!before_sums.Contains({0, index}),
                    "it uses {} both inside a sum of the rows and outside",
                    use_def_.OpAt({0, index}).Where());
    }
  }

 private:
  const Tensor* TensorOf(const std::string& name) const {
    const Variable& value = use_def_.ValueOf(0, name);
    return value.Holds<Tensor>() ? &value.Get<Tensor>() : nullptr;
  }
  bool HasRows(const std::string& name) const {
    return TensorOf(name) == nullptr || TensorOf(name)->dims().Product() == kUnknown;
  }

  // With the inputs that no feed sets, of which the planner will tell.
  Names Examples() const {
    Names examples;
    for (const VarDesc& var : use_def_.program().blocks[0].vars()) {
      const bool is_input = use_def_.Writers(var.name).empty() || IsFed(var.name);
      if (is_input && !var.persistable && var.dims.Product() == kUnknown)
        examples.push_back(var.name);
    }
    return examples;
  }
  bool IsFed(const std::string& name) const { return std::ranges::count(feeds_, name) > 0; }

  void MarkReached(const Access& access) {
    if (std::ranges::none_of(access.reads,
                             [&](const auto& name) { return reached_.contains(name); }))
      return;
    for (const std::string& name : access.writes) {
      const Tensor* value = TensorOf(name);
      if (value == nullptr || IsFloat(value->dtype())) reached_.insert(name);
    }
  }

  LossSums::Sum SumAt(size_t index, const std::string& result) const {
    const OpDesc& op = use_def_.OpAt({0, index});
    const bool adds = op.type == "mean" || op.type == "reduce_mean" || op.type == "reduce_sum";
    LODFLOW_CHECK(adds && TensorOf(result)->numel() == 1,
                  "it takes the rows of a batch through {}, which is no sum or mean of them all",
                  op.Where());
    const Sharding& rows = rows_.at(index);
    LODFLOW_CHECK(rows.IsShard() || assumes_,
                  "because of {}, an example's loss may depend on the other examples of its batch. "
                  "If it does not, or to let each batch see only its own, set assume_separable",
                  rows.cause);
    return {TensorOf(op.Input("X")[0])->dtype(), *TensorOf(result), reached_.contains(result)};
  }

  const UseDef use_def_;
  const Names& feeds_;
  const bool assumes_;
  NameSet reached_;
  // What each operator that reads rows of the batch has of them.
  std::map<size_t, Sharding> rows_;
  std::set<size_t> seen_;
};

}  // namespace

LossSums FindLossSums(const ProgramDesc& program, const std::string& loss, const Names& feeds,
                      const Optimizer& optimizer) {
  LossSums found;
  LossAnalysis analysis(program, feeds, optimizer);
  analysis.Find(loss, program.blocks[0].ops.size(), found);
  if (optimizer.assume_separable) analysis.ExpectNoneNested(found);
  return found;
}

}  // namespace lodflow
