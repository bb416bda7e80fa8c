// Loop-invariant code motion, and loop fission for the work that depends on no state. An operator
// that treats each row alone can run once on the rows of all steps, and the scan takes its result
// as a new input:
//
//   @scan(xt in x)                   k = exp(w)
//       k = exp(w)                   ps = mul(x, k)
//       p = mul(xt, k)       =>      @scan(p in ps)
//       next = sum(p, h)                 next = sum(p, h)
#include <algorithm>
#include <optional>

#include "compiler/loops/row_wise.h"
#include "compiler/loops/scan_editor.h"

namespace lodflow {
namespace {

void MoveDeclaration(BlockDesc& from, BlockDesc& to, const std::string& name) {
  for (VarDesc& var : from.TakeVars()) (var.name == name ? to : from).AddVar(std::move(var));
}

void HoistInvariants(ScanEditor& e) {
  const auto invariant = [&](const std::string& name) { return e.IsInvariant(name); };
  const Names results = e.scan.Results();
  const auto is_result = [&](const std::string& name) {
    return std::ranges::count(results, name) > 0;
  };
  Ops kept;
  for (const OpDesc& op : e.step()) {
    if (!e.IsPure(op) || !std::ranges::all_of(op.Reads(), invariant) ||
        std::ranges::any_of(op.Writes(), is_result)) {
      kept.push_back(op);
      continue;
    }
    for (const std::string& name : op.Writes()) {
      MoveDeclaration(e.program.blocks[e.body], e.program.blocks[e.parent], name);
    }
    e.before.push_back(op);
    ++e.report().moved_before;
  }
  e.step() = std::move(kept);
}

class RowHoister {
 public:
  RowHoister(ScanEditor& editor, bool biases, NameSet fusible = {})
      : e_(editor), biases_(biases), fusible_(std::move(fusible)) {
    for (const auto& [outer, inner] : e_.scan.inputs) {
      if (e_.IsFlat(inner) && !e_.scan.flat) continue;
      rows_[inner] = {true, e_.IsFlat(inner) ? e_.scan.like : outer};
      wholes_[inner] = outer;
    }
    for (const auto& [outer, inner] : e_.scan.statics) {
      rows_[inner] = {false, e_.IsFlat(inner) ? "" : outer};
      wholes_[inner] = outer;
    }
  }

  void Hoist() {
    const std::vector<bool> moves = Choose();
    Ops kept;
    Names made;
    for (size_t i = 0; i < moves.size(); ++i) {
      const OpDesc& op = e_.step()[i];
      moves[i] ? Move(op, made) : kept.push_back(op);
    }
    e_.step() = std::move(kept);

    NameSet read;
    for (const OpDesc& op : e_.step()) read.merge(AccessOf(e_.program, op).reads);
    for (const std::string& name : e_.scan.Results()) read.insert(name);
    for (const std::string& name : made) {
      if (read.contains(name)) AddPort(name);
    }
  }

 private:
  // What the rows of a value stand for, over all steps.
  struct Rows {
    bool of_steps;     // Else each step has the same.
    std::string like;  // The outer tensor with their LoD. Empty if there is one for each sequence.
    bool operator==(const Rows&) const = default;
  };

  std::optional<Rows> RowsOf(const OpDesc& op) const {
    const Rows each_sequence = {false, ""};
    const Rows each_step = {true, e_.scan.like};
    std::optional<Rows> all;
    for (const std::string& name : op.Reads()) {
      if (e_.IsInvariant(name)) continue;
      if (!rows_.contains(name)) return std::nullopt;
      const Rows& rows = rows_.at(name);
      if (!all || (e_.scan.flat && all == each_sequence && rows == each_step)) all = rows;
      if (all != rows && !(e_.scan.flat && all == each_step && rows == each_sequence))
        return std::nullopt;
    }
    return all;
  }

  // A port takes its LoD from its source, so the results must not lose or gain one.
  bool KeepsLevels(const OpDesc& op) const {
    int levels = 0;
    for (const std::string& name : op.Reads()) {
      if (!e_.IsInvariant(name)) levels = std::max(levels, e_.ShapeOf(name).NumLevels());
    }
    return std::ranges::any_of(op.Writes(), [&](const std::string& name) {
      return e_.ShapeOf(name).NumLevels() == levels;
    });
  }

  // These cost less inside a step than in a pass of their own over the batch, so they move only if
  // that lets a later operator move.
  bool IsSlight(const OpDesc& op) const {
    if (!op.Writes().empty() && fusible_.contains(op.Writes()[0])) return true;
    if (op.type == "elementwise_add") return !biases_ && e_.IsInvariant(op.Input("Y")[0]);
    return op.type == "split" || op.type == "slice" || op.type == "concat";
  }

  std::vector<bool> Choose() {
    const Ops& ops = e_.step();
    std::vector<bool> moves(ops.size());
    for (size_t i = 0; i < ops.size(); ++i) {
      const std::optional<Rows> rows = RowsOf(ops[i]);
      moves[i] = rows && e_.IsPure(ops[i]) && IsRowWise(e_, ops[i]) && KeepsLevels(ops[i]);
      if (!moves[i]) continue;
      for (const std::string& name : ops[i].Writes()) rows_[name] = *rows;
    }
    NameSet wanted;
    for (const Scan::Port& output : e_.scan.outputs) wanted.insert(output.inner);
    for (size_t i = ops.size(); i-- > 0;) {
      if (IsSlight(ops[i])) {
        moves[i] = moves[i] && std::ranges::any_of(ops[i].Writes(), [&](const std::string& name) {
                     return wanted.contains(name);
                   });
      }
      if (!moves[i]) continue;
      for (const std::string& name : ops[i].Reads()) wanted.insert(name);
    }
    return moves;
  }

  // A value that is the same at each step, either for all sequences or for those that ever run.
  // Each is made from the other when it is first wanted.
  std::string Static(const std::string& name, bool all) {
    std::string& tensor = (all ? wholes_ : running_)[name];
    if (!tensor.empty()) return tensor;
    std::vector<Slot> inputs = {{"X", {(all ? running_ : wholes_).at(name)}},
                                {"RankTable", {e_.scan.table}}};
    if (!rows_.at(name).like.empty()) inputs.push_back({"Like", {rows_.at(name).like}});
    return tensor = e_.Emit(e_.before, all ? "@all_rows" : "@running_rows", inputs);
  }

  // The outer tensor for all steps of a value.
  std::string Whole(const std::string& name, bool of_steps) {
    const Rows& rows = rows_.at(name);
    if (!of_steps) return Static(name, false);
    if (!rows.of_steps) return e_.AtEveryStep(Static(name, true));
    // The loop would have refused an input with another LoD.
    if (e_.Writers(name) == 0 && checked_.insert(name).second) {
      wholes_[name] = e_.WithLoDOf(wholes_[name], rows.like);
    }
    return wholes_.at(name);
  }

  void Move(OpDesc op, Names& made) {
    const bool of_steps = rows_.at(op.Writes()[0]).of_steps;
    for (const std::string& name : op.Reads()) {
      if (!e_.IsInvariant(name)) op.RenameInputs(name, Whole(name, of_steps));
    }
    for (const std::string& name : op.Writes()) {
      const std::string& outer = (of_steps ? wholes_ : running_)[name] = e_.NewOuter(name);
      op.RenameOutputs(name, outer);
      e_.Declaration(outer).stop_gradient = e_.Declaration(name).stop_gradient;
      made.push_back(name);
    }
    e_.before.push_back(std::move(op));
    ++e_.report().moved_before;
  }

  void AddPort(const std::string& name) {
    const Rows& rows = rows_.at(name);
    const std::string whole = rows.of_steps ? e_.NewOuter(name) : Static(name, true);
    if (rows.of_steps) e_.before.push_back(e_.AsSteps(wholes_.at(name), rows.like, whole));
    e_.Declare(name, e_.ShapeOf(name));
    (rows.of_steps ? e_.scan.inputs : e_.scan.statics).push_back({whole, name});
  }

  ScanEditor& e_;
  const bool biases_;
  const NameSet fusible_;
  std::map<std::string, Rows> rows_;
  std::map<std::string, std::string> wholes_;
  std::map<std::string, std::string> running_;
  NameSet checked_;
};

}  // namespace

void HoistAllBut(ScanEditor& editor, const NameSet& fusible) {
  HoistInvariants(editor);
  RowHoister(editor, false, fusible).Hoist();
}

void HoistLoopInvariants(Loops& loops) { EditScans(loops, HoistInvariants); }

void HoistFromScans(Loops& loops) {
  EditScans(loops, [](ScanEditor& editor) { HoistAllBut(editor, {}); });
}

void HoistBiases(Loops& loops) {
  EditScans(loops, [](ScanEditor& editor) { RowHoister(editor, true).Hoist(); });
}

}  // namespace lodflow
