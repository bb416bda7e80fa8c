// Sharding propagation, as in SPMD partitioners: a forward dataflow analysis finds which variables
// hold a shard of the batch, and collectives are inserted where an operator needs more than that.
#include <algorithm>
#include <map>

#include "compiler/analysis/properties.h"
#include "compiler/distributed/data_parallel.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/dead_code.h"
#include "framework/analysis/inference.h"

namespace lodflow {
namespace {

// How what a rank has of a variable relates to what a single process would have.
struct Holding {
  enum Kind : uint8_t {
    kSame,
    kRows,    // Its own rows. Those of all ranks, one after another, are the whole.
    kSorted,  // Its own rows in the order of a rank table, as in the steps of a dynamic RNN.
    kFilled,  // Its own number of equal rows, which fit either order.
    kOwn,     // Something that changes with the cut, such as the length of its longest sequence.
  };

  bool IsShard() const { return kind != kSame && kind != kOwn; }

  Kind kind = kSame;
  // The operator that made it kOwn, or that made a kSame out of the rows of all ranks.
  std::string cause;
};

using Holdings = std::map<std::string, Holding>;

Holding OwnSince(const OpDesc& op) { return {Holding::kOwn, op.Where()}; }

// For a variable that may hold either, or that `op` makes row by row from both.
Holding Merge(const Holding& a, const Holding& b, const OpDesc& op) {
  if (a.kind == b.kind || a.kind == Holding::kOwn) return a;
  if (b.kind == Holding::kOwn || (a.kind == Holding::kFilled && b.IsShard())) return b;
  return b.kind == Holding::kFilled && a.IsShard() ? a : OwnSince(op);
}

class Sharder {
 public:
  Sharder(ProgramDesc& program, const Names& feeds) : program_(program), inference_(program) {
    inference_.InferBlock(0);
    for (const VarDesc& var : program.Parameters()) held_[var.name] = {};
    for (const std::string& name : feeds) held_[name].kind = Holding::kRows;
  }

  ShardedForward Rewrite(const std::string& loss, NameSet visible, int ranks) {
    for (const OpDesc& op : std::exchange(program_.blocks[0].ops, {})) Place(op);
    for (const VarDesc& var : program_.blocks[0].vars()) {
      if (!var.persistable) continue;
      LODFLOW_CHECK(!Of(var.name).IsShard(), "the parameter '{}' is set to rows of the batch",
                    var.name);
      visible.insert(var.name);
    }
    for (const std::string& name : visible) {
      const Holding held = Of(name);
      LODFLOW_CHECK(held.kind != Holding::kSorted, "'{}' is in the order of a rank table", name);
      LODFLOW_CHECK(held.kind != Holding::kOwn,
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
  Holding Of(const std::string& name) const {
    const auto found = held_.find(name);
    return found != held_.end() ? found->second : Holding();
  }

  const Variable& AbstractValueOf(int block, const std::string& name) {
    return inference_.Overall(block, name);
  }
  LoDTensor ShapeOf(int block, const std::string& name) {
    const Variable& value = AbstractValueOf(block, name);
    return value.Holds<Tensor>() ? value.Get<LoDTensor>() : LoDTensor();
  }

  Properties PropertiesOf(int block, const OpDesc& op) {
    return {op, [&](const std::string& name) { return ShapeOf(block, name); }};
  }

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
      FollowBlock(op);
    } else if (const std::optional<Holding> held = Locally(0, op)) {
      Record(0, op, *held);
    } else if (!CanGather(op)) {
      Record(0, op, OwnSince(op));
    } else if (const std::optional<ReducedAxes> reduced = SumOverRows(op)) {
      Record(0, op, {});
      return SumOverRanks(op, *reduced);
    } else {
      GatherInputs(op);
      Record(0, op, {Holding::kSame, op.Where()});
    }
    program_.blocks[0].ops.push_back(std::move(op));
  }

  bool CanGather(const OpDesc& op) {
    return std::ranges::all_of(op.Reads(), [&](const std::string& name) {
      return !Of(name).IsShard() ||
             (Of(name).kind != Holding::kSorted && AbstractValueOf(0, name).Holds<Tensor>());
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

  // What an operator's results are if each rank runs it on what it has. Nothing if it is not
  // batch-separable, and so would need the rows of others.
  std::optional<Holding> Locally(int block, const OpDesc& op) {
    std::optional<Holding> rows;
    Holding common;
    for (const std::string& name : op.Reads()) {
      Holding held = Of(name);
      if (held.kind == Holding::kOwn) return held;
      if (held.IsShard()) rows = Merge(rows.value_or(held), held, op);
      if (!held.IsShard() && !held.cause.empty()) common = held;
    }
    if (!rows) return common;
    if (std::optional<Holding> held = ThroughSteps(op)) return held;
    const Independence independence = PropertiesOf(block, op).Independent(
        [&](const std::string& name) { return Of(name).IsShard(); });
    if (independence.of == Independence::Of::kNothing) return std::nullopt;
    return independence.only_counts ? Holding{Holding::kFilled} : rows;
  }

  // The operators that take a batch into the steps of a dynamic RNN, and out again.
  std::optional<Holding> ThroughSteps(const OpDesc& op) const {
    if (op.type == "max_sequence_len") return OwnSince(op);
    if (op.Input("X").empty()) return std::nullopt;
    Holding x = Of(op.Input("X")[0]);
    if (!x.IsShard() || (!op.Input("I").empty() && Of(op.Input("I")[0]).IsShard()))
      return std::nullopt;
    if (op.type == "lod_rank_table" || op.type == "read_from_array" || op.type == "write_to_array")
      return x;
    if (op.Input("RankTable").empty() || !IsBuiltIn(op.type)) return std::nullopt;
    const Holding table = Of(op.Input("RankTable")[0]);
    if (!table.IsShard()) return std::nullopt;
    const Holding sorted = {Holding::kSorted};
    const bool sorts = op.type == "lod_tensor_to_array" || op.type == "reorder_lod_tensor_by_rank";
    if (Merge(x, sorts ? table : sorted, op).kind == Holding::kOwn) return OwnSince(op);
    return op.type == "array_to_lod_tensor" ? table : sorted;
  }

  void Record(int block, const OpDesc& op, const Holding& held) {
    const bool learns = std::ranges::any_of(op.Reads(), [&](const std::string& name) {
      return FindVar(program_, block, name)->persistable;
    });
    if (held.kind == Holding::kSame && !held.cause.empty() && learns && result_.warning.empty()) {
      result_.warning = Format(
          "{} needs the whole batch, so from there on each rank does the work of all", held.cause);
    }
    for (const std::string& name : op.Writes()) {
      const bool adds_entry = op.type == "write_to_array" && held_.contains(name);
      held_[name] = adds_entry ? Merge(held_[name], held, op) : held;
    }
  }

  // A block may run any number of times, and ranks cannot meet inside it.
  void FollowBlock(const OpDesc& op) {
    const int block = op.SubBlock().value();
    for (bool changed = true; std::exchange(changed, false);) {
      const Holdings before = held_;
      for (const OpDesc& inner : program_.blocks[block].ops) {
        if (inner.SubBlock()) {
          FollowBlock(inner);
        } else {
          Record(block, inner, Locally(block, inner).value_or(OwnSince(inner)));
        }
      }
      changed = held_.size() != before.size();
      for (const auto& [name, old] : before) {
        held_[name] = Merge(old, held_[name], op);
        changed |= held_[name].kind != old.kind;
      }
    }
    if (RunsAlike(op)) return;
    // Each rank stops after its own longest sequence, which only the steps' own rows cannot tell.
    const NameSet writes = AccessOfBlock(program_, block).writes;
    for (const std::string& name : writes) {
      const bool steps = op.type == "while" && Of(name).kind == Holding::kSorted &&
                         AbstractValueOf(block, name).Holds<TensorArray>();
      if (!steps && Of(name).kind != Holding::kOwn && OwnerOf(program_, block, name) != block)
        held_[name] = OwnSince(op);
    }
  }

  // IfElse runs a branch wherever it has rows, and to skip it where it has none changes nothing.
  bool RunsAlike(const OpDesc& op) const {
    const bool branch = op.type == "conditional_block";
    if (!branch && op.type != "while") return false;
    const bool by_rows = branch && !AttrOf<bool>(op, "is_scalar_condition");
    return std::ranges::all_of(
        op.Input(branch ? "Cond" : "Condition"), [&](const std::string& name) {
          return Of(name).kind == Holding::kSame || (by_rows && Of(name).IsShard());
        });
  }

  ProgramDesc& program_;
  ShapeInference inference_;
  Holdings held_;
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
