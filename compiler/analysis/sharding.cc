#include "compiler/analysis/sharding.h"

#include <algorithm>

#include "compiler/analysis/open_axes.h"
#include "framework/analysis/blocks.h"

namespace lodflow {
namespace {

// For a variable that may hold either, or that `op` makes row by row from both.
Sharding Merge(const Sharding& a, const Sharding& b, const OpDesc& op) {
  if (a.kind == b.kind || a.kind == Sharding::kOwn) return a;
  if (b.kind == Sharding::kOwn || (a.kind == Sharding::kFilled && b.IsShard())) return b;
  return b.kind == Sharding::kFilled && a.IsShard() ? a : Sharding::OwnSince(op);
}

}  // namespace

ShardingAnalysis::ShardingAnalysis(const ProgramDesc& program, const Names& sharded_feeds, Cut cut)
    : program_(program), cut_(cut), inference_(program) {
  inference_.InferBlock(0);
  for (const VarDesc& var : program.Parameters()) held_[var.name] = {};
  for (const std::string& name : sharded_feeds) held_[name].kind = Sharding::kRows;
}

Sharding ShardingAnalysis::Of(const std::string& name) const {
  const auto found = held_.find(name);
  return found != held_.end() ? found->second : Sharding();
}

LoDTensor ShardingAnalysis::ShapeOf(int block, const std::string& name) {
  const Variable& value = inference_.Overall(block, name);
  return value.Holds<Tensor>() ? value.Get<LoDTensor>() : LoDTensor();
}

Properties ShardingAnalysis::PropertiesOf(int block, const OpDesc& op) {
  return {op, [&](const std::string& name) { return ShapeOf(block, name); }};
}

std::optional<Sharding> ShardingAnalysis::Locally(int block, const OpDesc& op) {
  std::optional<Sharding> rows;
  Sharding common;
  for (const std::string& name : op.Reads()) {
    Sharding held = Of(name);
    if (held.kind == Sharding::kOwn) return held;
    if (held.IsShard()) rows = Merge(rows.value_or(held), held, op);
    if (!held.IsShard() && !held.cause.empty()) common = held;
  }
  if (!rows) return common;
  const auto is_shard = [&](const std::string& name) { return Of(name).IsShard(); };
  if (cut_ == Cut::kAnywhere || !HasBatchOnOtherAxis(block, op)) {
    if (std::optional<Sharding> held = ThroughSteps(op)) return held;
    const Independence independence = PropertiesOf(block, op).Independent(is_shard);
    if (independence.of != Independence::Of::kNothing)
      return independence.only_counts ? Sharding{Sharding::kFilled} : rows;
  }
  const auto shape_of = [&](const std::string& name) { return ShapeOf(block, name); };
  return cut_ == Cut::kGiven && IsSeparableAlongOpenAxis(op, shape_of, is_shard) ? rows
                                                                                 : std::nullopt;
}

bool ShardingAnalysis::HasBatchOnOtherAxis(int block, const OpDesc& op) {
  return std::ranges::any_of(op.Reads(), [&](const std::string& name) {
    const Dims dims = ShapeOf(block, name).dims();
    return Of(name).IsShard() && dims.rank() > 0 && dims[0] != kUnknown;
  });
}

// The operators that take a batch into the steps of a dynamic RNN, and out again.
std::optional<Sharding> ShardingAnalysis::ThroughSteps(const OpDesc& op) const {
  if (op.type == "max_sequence_len") return Sharding::OwnSince(op);
  if (op.Input("X").empty()) return std::nullopt;
  Sharding x = Of(op.Input("X")[0]);
  if (!x.IsShard() || (!op.Input("I").empty() && Of(op.Input("I")[0]).IsShard()))
    return std::nullopt;
  if (op.type == "lod_rank_table" || op.type == "read_from_array" || op.type == "write_to_array")
    return x;
  if (op.Input("RankTable").empty() || !IsBuiltIn(op.type)) return std::nullopt;
  const Sharding table = Of(op.Input("RankTable")[0]);
  if (!table.IsShard()) return std::nullopt;
  const Sharding sorted = {Sharding::kSorted};
  const bool sorts = op.type == "lod_tensor_to_array" || op.type == "reorder_lod_tensor_by_rank";
  if (Merge(x, sorts ? table : sorted, op).kind == Sharding::kOwn) return Sharding::OwnSince(op);
  return op.type == "array_to_lod_tensor" ? table : sorted;
}

void ShardingAnalysis::Record(const OpDesc& op, const Sharding& held) {
  for (const std::string& name : op.Writes()) {
    const bool adds_entry = op.type == "write_to_array" && held_.contains(name);
    held_[name] = adds_entry ? Merge(held_[name], held, op) : held;
  }
}

void ShardingAnalysis::Follow(int block, const OpDesc& op) {
  op.SubBlock() ? FollowBlock(op) : Record(op, Locally(block, op).value_or(Sharding::OwnSince(op)));
}

// A block may run any number of times.
void ShardingAnalysis::FollowBlock(const OpDesc& op) {
  const int block = op.SubBlock().value();
  for (bool changed = true; std::exchange(changed, false);) {
    const auto before = held_;
    for (const OpDesc& inner : program_.blocks[block].ops) Follow(block, inner);
    changed = held_.size() != before.size();
    for (const auto& [name, old] : before) {
      held_[name] = Merge(old, held_[name], op);
      changed |= held_[name].kind != old.kind;
    }
  }
  if (RunsAlike(op)) return;
  // Each shard stops after its own longest sequence, which only the steps' own rows cannot tell.
  const NameSet writes = AccessOfBlock(program_, block).writes;
  for (const std::string& name : writes) {
    const bool steps = op.type == "while" && Of(name).kind == Sharding::kSorted &&
                       inference_.Overall(block, name).Holds<TensorArray>();
    if (!steps && Of(name).kind != Sharding::kOwn && OwnerOf(program_, block, name) != block)
      held_[name] = Sharding::OwnSince(op);
  }
}

// IfElse runs a branch wherever it has rows, and to skip it where it has none changes nothing.
bool ShardingAnalysis::RunsAlike(const OpDesc& op) const {
  const bool branch = op.type == "conditional_block";
  if (!branch && op.type != "while") return false;
  const bool by_rows = branch && !AttrOf<bool>(op, "is_scalar_condition");
  return std::ranges::all_of(op.Input(branch ? "Cond" : "Condition"), [&](const std::string& name) {
    return Of(name).kind == Sharding::kReplicated || (by_rows && Of(name).IsShard());
  });
}

}  // namespace lodflow
