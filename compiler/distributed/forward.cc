// Inserts collectives where an operator needs more than its rank's shard of the batch.
#include <algorithm>

#include "compiler/analysis/sharding.h"
#include "compiler/distributed/data_parallel.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/dead_code.h"

namespace lodflow {
namespace {

class Sharder : private ShardingAnalysis {
 public:
  Sharder(ProgramDesc& program, const Names& feeds)
      : ShardingAnalysis(program, feeds, Cut::kAnywhere), program_(program) {}

  ShardedForward Rewrite(const std::string& loss, NameSet visible, int ranks) {
    for (const OpDesc& op : std::exchange(program_.blocks[0].ops, {})) Place(op);
    for (const VarDesc& var : program_.blocks[0].vars()) {
      if (!var.persistable) continue;
      LODFLOW_CHECK(!Of(var.name).IsShard(), "the parameter '{}' is set to rows of the batch",
                    var.name);
      visible.insert(var.name);
    }
    for (const std::string& name : visible) {
      const Sharding held = Of(name);
      LODFLOW_CHECK(held.kind != Sharding::kSorted, "'{}' is in the order of a rank table", name);
      LODFLOW_CHECK(held.kind != Sharding::kOwn,
                    "because of {}, '{}' may depend on which sequences a rank has; a loop or "
                    "branch must not mix sequences",
                    held.cause, name);
      if (held.IsShard()) result_.shards.insert(name);
    }
    result_.objective =
        Of(loss).IsShard() ? loss : Add({"scale", {{"X", {loss}}}, {}, {{"scale", 1.0 / ranks}}});
    return result_;
  }

 private:
  std::string NewVariable() {
    BlockDesc& block = program_.blocks[0];
    return block.AddVar({Format("@RANKS@{}", block.ops.size())}).name;
  }

  // Appends a built-in operator to block 0, with a new variable as its Out unless it has one.
  std::string Add(OpDesc op) {
    op.type = BuiltInType(op.type);
    if (op.outputs.empty()) op.SetOutput("Out", {NewVariable()});
    op.origin = origin_;
    return program_.blocks[0].ops.emplace_back(std::move(op)).Output("Out")[0];
  }

  // In block 0, which all ranks run in step, they can exchange what an operator needs.
  void Place(OpDesc op) {
    origin_ = op.origin;
    if (op.SubBlock()) {
      Follow(0, op);
    } else if (const std::optional<Sharding> held = Locally(0, op)) {
      Record(op, *held);
    } else if (!CanGather(op)) {
      Record(op, Sharding::OwnSince(op));
    } else if (const std::optional<ReducedAxes> reduced = SumOverRows(op)) {
      Record(op, {});
      return SumOverRanks(op, *reduced);
    } else {
      GatherInputs(op);
      Record(op, {Sharding::kReplicated, op.Where()});
    }
    if (result_.warning.empty()) WarnIfRepeated(op);
    program_.blocks[0].ops.push_back(std::move(op));
  }

  bool CanGather(const OpDesc& op) {
    return std::ranges::all_of(op.Reads(), [&](const std::string& name) {
      return !Of(name).IsShard() || (Of(name).kind != Sharding::kSorted && IsTensor(name));
    });
  }

  void GatherInputs(OpDesc& op) {
    const Names reads = op.Reads();
    for (const std::string& name : NameSet(reads.begin(), reads.end())) {
      if (Of(name).IsShard()) op.RenameInputs(name, Add({"all_gather", {{"X", {name}}}}));
    }
  }

  // What the operator reduces, if it takes a floating sum or mean across the batch.
  std::optional<ReducedAxes> SumOverRows(const OpDesc& op) {
    const std::optional<ReducedAxes> reduced = PropertiesOf(0, op).Reduces();
    const bool sums =
        reduced &&
        (reduced->by == ReducedAxes::By::kSum || reduced->by == ReducedAxes::By::kMean) &&
        std::ranges::count(reduced->axes, 0) > 0 &&
        ShapeOf(0, op.Reads()[0]).dtype() >= DataType::kFloat32;
    return sums ? reduced : std::nullopt;
  }

  void SumOverRanks(OpDesc op, const ReducedAxes& reduced) {
    const Names x = op.Reads();
    const std::vector<Slot> result = {{"Out", op.Writes()}};
    if (reduced.by == ReducedAxes::By::kSum) {
      const std::string mine = NewVariable();
      op.RenameOutputs(op.Writes()[0], mine);
      program_.blocks[0].ops.push_back(std::move(op));
      Add({"all_reduce", {{"X", {mine}}}, result});
      return;
    }
    const Names mine = {
        Add({"reduce_sum", {{"X", x}}, {}, {{"dim", reduced.axes}, {"keep_dim", reduced.kept}}})};
    const Names count = {Add({"@count_terms", {{"X", x}, {"Sums", mine}}})};
    const Names total = {Add({"all_reduce", {{"X", mine}}})};
    Add({"elementwise_div", {{"X", total}, {"Y", count}}, result});
  }

  void WarnIfRepeated(const OpDesc& op) {
    const auto is_parameter = [&](const std::string& name) {
      return program_.FindVar(name)->persistable;
    };
    const auto is_gathered = [&](const std::string& name) {
      return Of(name).kind == Sharding::kReplicated && !Of(name).cause.empty();
    };
    const Access access = AccessOf(program_, op);
    const auto gathered = std::ranges::find_if(access.writes, is_gathered);
    if (gathered == access.writes.end() || std::ranges::none_of(access.reads, is_parameter)) return;
    result_.warning =
        Format("{} needs the whole batch, so from there on each rank does the work of all",
               Of(*gathered).cause);
  }

  ProgramDesc& program_;
  OpDesc::Origin origin_;
  ShardedForward result_;
};

}  // namespace

ShardedForward ShardForward(ProgramDesc& program, const Names& feeds, const std::string& loss,
                            const NameSet& visible, int ranks) {
  RemoveDeadOperators(program, visible);
  ShardedForward result = Within("cannot train on several ranks", [&] {
    return Sharder(program, feeds).Rewrite(loss, visible, ranks);
  });
  ShapeInference::FillDeclarations(program);
  return result;
}

}  // namespace lodflow
