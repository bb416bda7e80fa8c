// Layout propagation. Row-wise operators do not care about the order of the rows, and a cell can
// step through a time-major batch as it lies. If a batch with no padding meets only those, it is
// never reordered:
//
//   x = sequence_from_layout(given, full=true)         x = @join_steps(given)
//   p = mul(x, w)                                =>    p = mul(x, w)
//   h = @cell(p)                                       h = @cell(p, time_major=true)
//   y = sequence_to_layout(h)                          y = @part_steps(h)
#include <algorithm>

#include "compiler/analysis/properties.h"
#include "compiler/loops/passes.h"
#include "operators/tensor/fill.h"

namespace lodflow {
namespace {

class TimeMajorRows {
 public:
  explicit TimeMajorRows(Loops& loops)
      : loops_(loops), use_def_(loops.analyses.For(loops.program)) {}

  // The operators that take the place of the program's, or nothing if it must stay as it is.
  std::optional<Ops> Rewrite() {
    Ops ops = loops_.program.blocks[0].ops;
    for (OpDesc& op : ops) {
      const bool reads = std::ranges::any_of(AccessOf(loops_.program, op).reads, IsTimeMajor());
      if (reads ? !Follow(op) : !Enter(op)) return std::nullopt;
    }
    const auto is_seen = [&](const std::string& name) {
      return loops_.kept.contains(name) || use_def_->Writers(name).size() != 1 ||
             FindVar(loops_.program, 0, name)->persistable;
    };
    if (rows_.empty() || std::ranges::any_of(rows_, is_seen)) return std::nullopt;
    return ops;
  }

 private:
  Properties::Predicate IsTimeMajor() const {
    return [this](const std::string& name) { return rows_.contains(name); };
  }
  bool AllIn(const Names& names) const { return std::ranges::all_of(names, IsTimeMajor()); }
  bool NoneIn(const Names& names) const { return std::ranges::none_of(names, IsTimeMajor()); }
  bool Add(const Names& names) {
    for (const std::string& name : names) {
      if (name != kEmptyName) rows_.insert(name);
    }
    return true;
  }

  LoDTensor ShapeOf(const std::string& name) const {
    const Variable& value = use_def_->ValueOf(0, name);
    return value.Holds<LoDTensor>() ? value.Get<LoDTensor>() : LoDTensor();
  }
  static bool Is(const OpDesc& op, std::string_view type) {
    return IsBuiltIn(op.type) && Unqualified(op.type) == type;
  }
  static bool IsLayout(const OpDesc& op, std::string_view type) {
    return Is(op, type) && AttrOf<std::string>(op, "layout") == "time_major";
  }
  static void Replace(OpDesc& op, const std::string& type, const std::string& other) {
    op = {type, {{"X", op.Input("X")}, {other, op.Input(other)}}, op.outputs, {}, op.origin};
  }

  // Rows of two batches may be equally many, but are then not in one order.
  bool Enter(OpDesc& op) {
    if (!IsLayout(op, "sequence_from_layout") || !AttrOf<bool>(op, "full")) return true;
    if (sequences_.empty()) sequences_ = op.Input("Sequences");
    Replace(op, "@join_steps", "Sequences");
    return sequences_ == op.Input("Sequences") && Add(op.Writes());
  }

  bool Follow(OpDesc& op) {
    if (op.type == "@cell" || op.type == "@linear_scan") {
      op.SetAttr("time_major", true);
      return AllIn(op.Input("X")) && AllIn(op.Input("Like")) && NoneIn(op.Input("Initial")) &&
             Add(op.Output("Out"));
    }
    if (IsLayout(op, "sequence_to_layout")) {
      const bool same = AllIn(op.Input("X")) && op.Input("Sequences") == sequences_;
      Replace(op, "@part_steps", "Like");
      return same;
    }
    if (Is(op, "sequence_expand_as")) {
      const bool is_static = NoneIn(op.Input("X")) && ShapeOf(op.Input("X")[0]).NumLevels() == 0;
      Replace(op, "@every_step", "Y");
      return is_static && Add(op.Writes());
    }
    if (Is(op, "lod_rank_table")) return true;
    if (op.type == "@as_steps" || FilledValue(op)) return AllIn(op.Reads()) && Add(op.Writes());
    if (op.SubBlock() || Instantiate(op)->IsRandom()) return false;
    Properties properties(op, [this](const std::string& name) { return ShapeOf(name); });
    return !properties.MayHaveSideEffects() &&
           properties.Independent(IsTimeMajor()).of == Independence::Of::kRows && Add(op.Writes());
  }

  Loops& loops_;
  const std::shared_ptr<const UseDef> use_def_;
  NameSet rows_;
  Names sequences_;
};

}  // namespace

void KeepTimeMajor(Loops& loops) {
  if (std::optional<Ops> ops = TimeMajorRows(loops).Rewrite())
    loops.program.blocks[0].ops = std::move(*ops);
}

}  // namespace lodflow
