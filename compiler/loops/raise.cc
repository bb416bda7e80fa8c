// Loop raising, a kind of idiom recognition. A `while` that walks along the sequences of a rank
// table becomes a scan (scan.h). This is an LSTM that keeps h in an array and c in one variable:
//
//   table = lod_rank_table(x)                             table = lod_rank_table(x)
//   n = max_sequence_len(table)            FindCounter
//   t = fill_constant(value=0)             FindCounter
//   more = less_than(t, n)                 FindCounter
//   xs = lod_tensor_to_array(x, table)
//   hs = write_to_array(h0, t)
//   cs = assign(c0)                                       cs = assign(c0)
//   while(more)                                           y = @scan(RankTable=table, Like=x,
//     xt = read_from_array(xs, t)          TakeInput                X=x, x=["xt"],
//     m = read_from_array(hs, t)
//     h = shrink_rnn_memory(m, table, t)   TakeMemory               Initial=[h0, cs],
//     c = shrink_rnn_memory(cs, table, t)  TakeMemory               old=["h", "c"])
//     h1, c1 = the gates, of xt, h and c                    h1, c1 = the gates, of xt, h and c
//     cs = assign(c1)                                       cs@1 = assign(c1)
//     ys = write_to_array(h1, t)           TakeOutput
//     t = increment(t)                     FindCounter
//     hs = write_to_array(h1, t)
//     more = less_than(t, n)               FindCounter      @yield(Next=[h1, cs@1], Output=h1)
//   y = array_to_lod_tensor(ys, table)     TakeOutput
//
// The step is first put in SSA form, so that the match follows the data, whatever the order of the
// operators. Each Take* turns one operator into a port of the scan. One that fits no pattern stays
// in the step. The unmarked operators that vanish above are simply dead once the ports exist.
//
// A loop is raised if all of this holds. Otherwise an Obstacle says why not, and since the work is
// done on a copy of the program, nothing has changed.
//
// - No gradient block replays its steps, or those of the block around it.
// - The step writes each of its own variables before it reads it.
// - Whatever the step reads keeps one type and one rank.
// - The condition compares a counter with the longest length of a rank table, both before the loop
//   and at the end of each step. The loop changes neither the table nor the tensor it was made
//   from.
// - The counter starts at 0, and each step adds 1 to it.
// - The step does not read the condition.
#include <algorithm>
#include <optional>

#include "compiler/analysis/properties.h"
#include "compiler/loops/loop_context.h"
#include "compiler/loops/scan.h"
#include "compiler/loops/ssa.h"
#include "framework/gradient.h"
#include "operators/tensor/fill.h"

namespace lodflow {
namespace {

using LastValues = std::map<std::string, std::string>;

// An input that may be unset may also be left out.
const std::string& In(const OpDesc& op, std::string_view slot) {
  const Names& names = op.Input(slot);
  if (names.empty() || names[0] == kEmptyName) {
    throw Obstacle{Format("{} has no input {}", op.Where(), slot)};
  }
  return names[0];
}

class Raiser : LoopContext {
 public:
  Raiser(Loops& loops, int block, size_t index, LastValues last)
      : LoopContext(loops, block, index), last_(std::move(last)) {
    scan_.block = body;
    scan_.origin = outer_ops()[index].origin;
  }

  // Returns the position of the scan.
  size_t Raise() {
    ExpectWritesBeforeReads();
    ExpectFittingAbstractValues();
    const std::string condition = In(outer_ops()[index], "Condition");
    FindCounter(condition);
    Ops kept;
    for (const OpDesc& op : step()) {
      if (!TakeInput(op, kept) && !TakeMemory(op, kept) && !TakeOutput(op, kept))
        kept.push_back(op);
    }
    std::erase_if(kept, [&](const OpDesc& op) {
      return op.Writes() == Names{counter_} || op.Writes() == Names{condition};
    });
    step() = std::move(kept);
    if (AccessOfBlock(program, body).reads.contains(condition)) {
      throw Obstacle{Format("the step reads its own condition '{}'", condition)};
    }
    scan_.counter = NewInner(counter_);
    Declare(scan_.counter, ShapeOf(counter_));
    EditEachOp(program, body, [&](int, OpDesc& op) { op.RenameInputs(counter_, scan_.counter); });
    NameSet lasting = AccessOfBlock(program, body).writes;
    std::erase_if(lasting, [&](const std::string& name) { return !IsUsedLater(name); });
    scan_.Prune(program, lasting);

    const size_t position = index + before_.size();
    before_.push_back(scan_.Close(program));
    LeaveLastValues(condition);
    Ops& ops = outer_ops();
    // TakeOutput only blanks the operators that it replaces, so that positions stay valid.
    std::erase_if(ops, [](const OpDesc& op) { return op.type.empty(); });
    ops.insert(ops.erase(ops.begin() + index), before_.begin(), before_.end());
    return position;
  }

 private:
  // A `while` leaves its counter at the longest length and its condition false. A scan sets
  // neither, so two operators after it do, the second as counter < counter. They are added only for
  // a later reader. Otherwise they would be extra writers of those variables, which the sweep for
  // dead code keeps as long as anything reads an earlier value.
  void LeaveLastValues(const std::string& condition) {
    if (IsUsedLater(counter_) || IsUsedLater(condition)) {
      before_.push_back(
          {BuiltInType("max_sequence_len"), {{"RankTable", {scan_.table}}}, {{"Out", {counter_}}}});
    }
    if (IsUsedLater(condition)) {
      before_.push_back({BuiltInType("less_than"),
                         {{"X", {counter_}}, {"Y", {counter_}}},
                         {{"Out", {condition}}}});
    }
  }

  // Every pass takes a read of the step's own variable to see what the step writes to it.
  void ExpectWritesBeforeReads() const {
    NameSet written;
    for (const OpDesc& op : step()) {
      Access access = AccessOf(program, op);
      for (const std::string& name : access.reads_first) {
        if (IsLocal(name) && Writers(name) > 0 && !written.contains(name))
          throw Obstacle{Format("the step reads its own '{}' before it writes it", name)};
      }
      written.merge(access.writes);
    }
  }

  // Every pass takes a variable's abstract value to describe what the step reads from it.
  void ExpectFittingAbstractValues() const {
    for (const OpDesc& op : step()) {
      for (const std::string& name : AccessOf(program, op).reads) {
        if (IsMixed(name)) throw Obstacle{Format("'{}' takes several types or ranks", name)};
      }
    }
  }

  // The operator of this type that gives a variable the value that every step sees.
  const OpDesc* DefinitionOf(const std::string& name, std::string_view type) const {
    if (!IsLocal(name)) return IsInvariant(name) ? ReachingDefinition(name, type) : nullptr;
    const auto writer = std::ranges::find_if(
        step(), [&](const OpDesc& op) { return std::ranges::count(op.Writes(), name) > 0; });
    if (writer == step().end() || Writers(name) != 1) return nullptr;
    return writer->type == type ? &*writer : nullptr;
  }

  // Looks through copies within the step.
  std::string Original(const std::string& name) const {
    const OpDesc* copy = IsLocal(name) && CanBypass(name) ? DefinitionOf(name, "assign") : nullptr;
    return copy != nullptr && !copy->Input("X").empty() ? Original(In(*copy, "X")) : name;
  }

  static std::optional<double> ValueOf(const OpDesc* fill) {
    return fill != nullptr && fill->Reads().empty() ? FilledValue(*fill) : std::nullopt;
  }

  bool EntersAsZero(const std::string& name) const {
    const OpDesc* copy = ReachingDefinition(name, "assign");
    if (copy != nullptr && !copy->Input("X").empty()) return EntersAsZero(In(*copy, "X"));
    return ValueOf(ReachingDefinition(name, "fill_constant")) == 0;
  }

  // An integer of the step, as an outer variable plus a constant.
  std::pair<std::string, double> Affine(const std::string& name) const {
    const std::string value = Original(name);
    const auto plus = [&](const std::string& base, double amount) {
      const auto [variable, offset] = Affine(base);
      return std::pair(variable, offset + amount);
    };
    if (!IsLocal(value)) return {value, 0};
    if (const OpDesc* op = DefinitionOf(value, "increment")) {
      return plus(In(*op, "X"), AttrOf<double>(*op, "step"));
    }
    if (const OpDesc* op = DefinitionOf(value, "scale");
        op != nullptr && op->Reads().size() == 1 && AttrOf<double>(*op, "scale") == 1) {
      return plus(In(*op, "X"), AttrOf<double>(*op, "bias"));
    }
    if (const OpDesc* op = DefinitionOf(value, "elementwise_add")) {
      for (const auto& [a, b] : {std::pair("X", "Y"), std::pair("Y", "X")}) {
        if (ValueOf(DefinitionOf(In(*op, b), "fill_constant")) == 1) return plus(In(*op, a), 1);
      }
    }
    return {value, 0};
  }

  bool IsStep(const std::string& name, double offset) const {
    return Affine(name) == std::pair(counter_, offset);
  }

  // The table, if `name` is its longest length.
  std::string TableOfLength(const std::string& name) const {
    const OpDesc* op = DefinitionOf(Original(name), "max_sequence_len");
    if (const OpDesc* length = DefinitionOf(Original(name), "lod_array_length")) {
      op = DefinitionOf(In(*length, "X"), "lod_tensor_to_array");
    }
    return op != nullptr && IsInvariant(In(*op, "RankTable")) ? In(*op, "RankTable") : "";
  }

  // For a condition that holds while a < b: a and b.
  template <class Find>
  static Names Compared(const Find& find) {
    if (const OpDesc* op = find("less_than")) return {In(*op, "X"), In(*op, "Y")};
    if (const OpDesc* op = find("greater_than")) return {In(*op, "Y"), In(*op, "X")};
    if (const OpDesc* op = find("not_equal")) return {In(*op, "X"), In(*op, "Y")};
    return {};
  }

  // Finds the counter and the table, from the comparison that gives the condition its last value.
  void FindCounter(const std::string& condition) {
    const Names next = Compared([&](std::string_view type) {
      return last_.contains(condition) ? DefinitionOf(Original(last_.at(condition)), type)
                                       : nullptr;
    });
    if (!next.empty()) {
      counter_ = Affine(next[0]).first;
      scan_.table = TableOfLength(next[1]);
    }
    const OpDesc* table = ReachingDefinition(scan_.table, "lod_rank_table");
    if (table == nullptr || !IsInvariant(In(*table, "X"))) {
      throw Obstacle{
          Format("its condition '{}' does not compare a counter with the longest length "
                 "of a rank table",
                 condition)};
    }
    const Names first =
        Compared([&](std::string_view type) { return ReachingDefinition(condition, type); });
    if (!last_.contains(counter_) || !IsStep(last_.at(counter_), 1) || !IsStep(next[0], 1) ||
        !EntersAsZero(counter_) || first.empty() || !EntersAsZero(first[0]) ||
        TableOfLength(first[1]) != scan_.table) {
      throw Obstacle{Format("'{}' does not count each step, from 0", counter_)};
    }
    scan_.like = In(*table, "X");
    scan_.flat = ShapeOf(scan_.like).NumLevels() <= AttrOf<int>(*table, "level") + 1;
  }

  // The outer tensor that an operator of this type rearranged by the table, or nothing.
  std::string Rearranged(const std::string& name, std::string_view type) const {
    const OpDesc* op = IsLocal(name) || !CanBypass(name) ? nullptr : DefinitionOf(name, type);
    if (op == nullptr || In(*op, "RankTable") != scan_.table) return "";
    return IsInvariant(In(*op, "X")) ? In(*op, "X") : "";
  }

  bool ReadsThisStep(const OpDesc& op) const {
    return op.type == "read_from_array" && op.Input("X_W").empty() && IsStep(In(op, "I"), 0);
  }

  // The variable that the scan sets in place of `op`.
  std::string PortFor(const OpDesc& op, Ops& kept) {
    const std::string& result = op.Output("Out")[0];
    std::string port =
        CanBypass(result) && Writers(result) == 1 && IsLocal(result) ? result : NewInner(result);
    Declare(port, ShapeOf(result));
    if (port != result) kept.push_back(AssignOp(port, result));
    return port;
  }

  // A variable of the step that holds `value` until the step ends.
  std::string Result(const std::string& value, Ops& kept) {
    if (IsLocal(value) && Writers(value) <= 1) return value;
    kept.push_back(AssignOp(value, NewInner(value)));
    return kept.back().Writes()[0];
  }

  // Entry t of an array that was cut from a tensor by the table.
  bool TakeInput(const OpDesc& op, Ops& kept) {
    const std::string input =
        ReadsThisStep(op) ? Rearranged(In(op, "X"), "lod_tensor_to_array") : "";
    if (input.empty()) return false;
    scan_.inputs.push_back({input, PortFor(op, kept)});
    return true;
  }

  // A memory is a static input if it never changes, and else a state, in a variable or an array.
  bool TakeMemory(const OpDesc& op, Ops& kept) {
    if (op.type != "shrink_rnn_memory" || In(op, "RankTable") != scan_.table ||
        !IsStep(In(op, "I"), 0)) {
      return false;
    }
    const std::string memory = Original(In(op, "X"));
    if (const std::string input = Rearranged(memory, "reorder_lod_tensor_by_rank");
        !input.empty()) {
      scan_.statics.push_back({input, PortFor(op, kept)});
      return true;
    }
    const std::optional<Scan::State> state =
        last_.contains(memory) ? Scan::State{memory, "", last_.at(memory)} : StateInArray(memory);
    if (!state) return false;
    scan_.states.push_back({CheaperInitial(state->initial), PortFor(op, kept), state->next});
    return true;
  }

  // Entry 0 of the array is written before the loop, and entry t + 1 in step t.
  std::optional<Scan::State> StateInArray(const std::string& memory) const {
    const OpDesc* read =
        IsLocal(memory) && CanBypass(memory) ? DefinitionOf(memory, "read_from_array") : nullptr;
    if (read == nullptr || !ReadsThisStep(*read)) return std::nullopt;
    const std::string& array = In(*read, "X");
    const OpDesc* first = ReachingDefinition(array, "write_to_array");
    const auto next = std::ranges::find_if(step(), [&](const OpDesc& op) {
      return op.type == "write_to_array" && op.Writes() == Names{array} && IsStep(In(op, "I"), 1);
    });
    if (first == nullptr || next == step().end() || Writers(array) != 2 || !CanBypass(array) ||
        !EntersAsZero(In(*first, "I")) || !IsLocal(In(*next, "X")) ||
        Writers(In(*next, "X")) != 1) {
      return std::nullopt;
    }
    return Scan::State{In(*first, "X"), "", In(*next, "X")};
  }

  // A constant that is sized by the first step would need the whole input cut into steps. This
  // sizes it by the batch, which gives it at least as many rows.
  std::string CheaperInitial(const std::string& initial) {
    const OpDesc* fill = ReachingDefinition(initial, "fill_constant_batch_size_like");
    if (fill == nullptr || !scan_.flat || loops.kept.contains(initial)) return initial;
    const OpDesc* read = ReachingDefinition(In(*fill, "Input"), "read_from_array");
    if (read == nullptr || !EntersAsZero(In(*read, "I")) ||
        AttrOf<int>(*fill, "input_dim_idx") != 0 || AttrOf<int>(*fill, "output_dim_idx") != 0 ||
        ShapeOf(In(*fill, "Input")).NumLevels() > 0 ||
        Rearranged(In(*read, "X"), "lod_tensor_to_array").empty()) {
      return initial;
    }
    OpDesc& cheaper = before_.emplace_back(*fill);
    cheaper.SetInput("Input", {scan_.like});
    cheaper.SetOutput("Out", {NewOuter(initial)});
    return cheaper.Writes()[0];
  }

  // Entry t of an array that nothing reads but to join it by the table, after the loop.
  bool TakeOutput(const OpDesc& op, Ops& kept) {
    if (op.type != "write_to_array" || !IsStep(In(op, "I"), 0)) return false;
    const std::string& array = op.Output("Out")[0];
    const std::vector<size_t> readers = Readers(array);
    const auto joins = [&](size_t i) {
      const OpDesc& reader = outer_ops()[i];
      return i > index && reader.type == "array_to_lod_tensor" &&
             In(reader, "RankTable") == scan_.table && IsUnchanged(scan_.table, index, i);
    };
    if (OwnerOf(program, body, array) != parent || Writers(array) != 1 || !CanBypass(array) ||
        readers.empty() || !std::ranges::all_of(readers, joins)) {
      return false;
    }
    for (const size_t i : readers) {
      OpDesc& reader = outer_ops()[i];
      const std::string result = reader.Output("Out")[0];
      // The scan's output is declared anew, so it cannot be a variable that has an earlier value.
      const bool moves = Writers(result) == 1 && OwnerOf(program, parent, result) == parent &&
                         !Declaration(result).persistable && !loops.feeds.contains(result) &&
                         (Readers(result).empty() || Readers(result)[0] > i);
      const std::string output = moves ? result : NewOuter(result);
      const LoDTensor& entry = ShapeOf(array);
      const int levels =
          AttrOf<int>(*ReachingDefinition(scan_.table, "lod_rank_table"), "level") + 1;
      Declare(output, {LoD::Empty(levels + entry.NumLevels()),
                       Tensor(entry.dtype(), entry.dims().With(0, kUnknown))});
      reader = moves ? OpDesc() : AssignOp(output, result);
      scan_.outputs.push_back({output, Result(In(op, "X"), kept)});
    }
    return true;
  }

  const LastValues last_;
  std::string counter_;
  Scan scan_;
  Ops before_;
};

size_t RaiseLoop(Loops& loops, int block, size_t index) {
  ProgramDesc& program = loops.program;
  const int body = program.blocks[block].ops[index].SubBlock().value();
  for (const BlockDesc& other : program.blocks) {
    if (other.forward == body || other.forward == block) {
      throw Obstacle{"it comes with a gradient block, which replays its steps"};
    }
  }
  ProgramDesc changed = program;
  Loops trial = {changed, loops.kept, loops.feeds};
  const size_t position =
      Raiser(trial, block, index, ConvertToSsa(changed, body, loops.feeds)).Raise();
  program = std::move(changed);
  return position;
}

void RaiseIn(Loops& loops, int block) {
  const auto op_at = [&](size_t i) -> const OpDesc& { return loops.program.blocks[block].ops[i]; };
  for (size_t i = 0; i < loops.program.blocks[block].ops.size(); ++i) {
    if (const std::optional<int> sub = op_at(i).SubBlock()) RaiseIn(loops, *sub);
    if (op_at(i).type != "while") continue;
    LoopReport& report = loops.ReportOf(op_at(i).origin);
    try {
      i = RaiseLoop(loops, block, i);
      report.path = LoopReport::Path::kStepByStep;
      report.obstacle.clear();
    } catch (const Obstacle& obstacle) {
      report.obstacle = obstacle.reason;
    }
  }
}

}  // namespace

void RaiseLoops(Loops& loops) { RaiseIn(loops, 0); }

}  // namespace lodflow
