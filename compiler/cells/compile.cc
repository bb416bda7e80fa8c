// Lowering of a scan to a cell of the recurrent engine, which runs all steps as one operator:
//
//   y = @scan(xt in x, h from h0)
//       p = mul(h, w)                  =>      y = @cell(X=x, Weights=w, Initial=h0)
//       next = tanh(sum(p, xt))
//
// The diagram in expand.cc shows the way from one to the other. The cell takes only whole column
// chunks, so where one is narrower, ordinary operators pad what goes in and cut what comes out.

#include "compiler/cells/end_states.h"
#include "compiler/cells/expand.h"
#include "framework/gradient.h"
#include "framework/origin.h"
#include "framework/registry.h"

namespace lodflow::cells {
namespace {

using Widths = std::vector<int64_t>;

class Installer {
 public:
  explicit Installer(ScanEditor& editor)
      : e_(editor),
        rows_(Trace(editor, Ranks::kMatrices)),
        cuts_(CutRows(rows_)),
        expansion_(Expand(rows_, cuts_, editor.loops.cells.compensated)) {}

  void Install() {
    const recurrent::GeneratedCell cell = BuildCell(expansion_, e_.loops.cells.narrow_gates);
    if (cell.Tensors() > recurrent::kMaxTensors) {
      throw Obstacle{"the step has more inputs, parameters and states than a cell has room for"};
    }
    OpDesc op = {"@cell",
                 {{"Like", {e_.scan.like}}},
                 {},
                 {{"code", Encode(cell)}, {"reverse", e_.scan.reverse}},
                 e_.scan.origin};
    op.SetAttr(kStandsFor, OpDesc{.type = "while", .origin = op.origin}.Where());
    const Names inputs = Inputs();
    Names reread;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      if (cell.Rereads(i)) reread.push_back(inputs[i]);
    }
    op.SetInput("X", inputs);
    op.SetInput("Reread", reread);
    op.SetInput("Constants", Constants());
    op.SetInput("Weights", Matrices());
    // Zeros need not be passed, unless the operator has no other input to take its type from.
    const FirstStates first(e_, !inputs.empty());
    op.SetAttr("ranked", first.ranked);
    op.SetInput("Initial", Initials(first.names));
    op.SetOutput("Out", Outputs());
    const auto padded_last = [&](const std::string& name, size_t state) {
      return PaddedResult(name, rows_.states[state].old);
    };
    if (!first.ranked) op.SetOutput("Final", TakeOverLastStates(e_, padded_last));
    e_.before.push_back(std::move(op));
  }

 private:
  std::string Emit(const std::string& type, const Names& x, OpDesc::Attributes attrs) {
    return e_.Emit(e_.before, type, {{"X", x}}, std::move(attrs));
  }
  std::string Joined(const Names& parts, int axis) {
    return parts.size() == 1 ? parts[0] : Emit("concat", parts, {{"axis", axis}});
  }

  // Runs of chunks, each of which ends with one that needs padding, or with the row.
  Widths RunsOf(const Widths& chunks) const {
    Widths runs = {0};
    for (size_t k = 0; k < chunks.size(); ++k) {
      runs.back() += chunks[k];
      if (chunks[k] < cuts_.units && k + 1 < chunks.size()) runs.push_back(0);
    }
    return runs;
  }
  int64_t PaddingOf(int64_t run) const { return (cuts_.units - run % cuts_.units) % cuts_.units; }

  std::string Padded(const std::string& tensor, int rank, int axis, const Widths& chunks) {
    const Widths runs = RunsOf(chunks);
    Names parts = e_.Split(tensor, axis, runs);
    for (size_t k = 0; k < runs.size(); ++k) {
      Widths paddings(2 * rank);
      paddings[2 * axis + 1] = PaddingOf(runs[k]);
      if (PaddingOf(runs[k]) > 0) parts[k] = Emit("pad", {parts[k]}, {{"paddings", paddings}});
    }
    return Joined(parts, axis);
  }

  // An input or a constant, as Expand expects it.
  std::string InChunks(const std::string& tensor, int rank, int row) {
    if (rows_.rows[row].width > 1 || cuts_.units == 1)
      return Padded(tensor, rank, rank - 1, cuts_.widths[row]);
    std::vector<int> times(rank, 1);
    times.back() = static_cast<int>(cuts_.units);
    return Emit("expand", {tensor}, {{"expand_times", times}});
  }

  Names Inputs() {
    Names inputs;
    for (const int row : expansion_.inputs)
      inputs.push_back(InChunks(rows_.rows[row].name, 2, row));
    return inputs;
  }

  Names Constants() {
    Names constants;
    for (const int row : expansion_.constants) {
      const std::string& name = rows_.rows[row].name;
      constants.push_back(InChunks(name, e_.ShapeOf(name).dims().rank(), row));
    }
    for (const int64_t width : expansion_.masks) {
      const std::string ones =
          e_.Emit(e_.before, "fill_constant", {},
                  {{"shape", Widths{width}}, {"dtype", rows_.type}, {"value", 1.0}});
      constants.push_back(Padded(ones, 1, 0, {width}));
    }
    return constants;
  }

  Names Matrices() {
    Names matrices;
    for (const Expansion::Matrix& matrix : expansion_.matrices) {
      const int sums_axis = matrix.transposed ? 0 : 1;
      Names parts;
      for (const int row : matrix.gemms) {
        std::string part = rows_.rows[row].name;
        if (rows_.rows[row].transposed != matrix.transposed)
          part = Emit("transpose", {part}, {{"axis", std::vector{1, 0}}});
        parts.push_back(Padded(part, 2, sums_axis, cuts_.widths[row]));
      }
      const int operand = rows_.rows[matrix.gemms[0]].operands[0];
      matrices.push_back(Padded(Joined(parts, sums_axis), 2, 1 - sums_axis, cuts_.widths[operand]));
    }
    return matrices;
  }

  Names Initials(Names names) {
    for (size_t s = 0; s < names.size(); ++s) {
      if (names[s] != kEmptyName)
        names[s] = Padded(names[s], 2, 1, cuts_.widths[rows_.states[s].old]);
    }
    return names;
  }

  // Where the cell must write a row so that `name` gets it without padding.
  std::string PaddedResult(const std::string& name, int row) {
    const Widths runs = RunsOf(cuts_.widths[row]);
    if (runs.size() == 1 && PaddingOf(runs[0]) == 0) return name;
    std::string padded = e_.NewOuter(name);
    Names parts;
    int64_t first = 0;
    for (const int64_t run : runs) {
      parts.push_back(
          e_.Emit(e_.after, "slice", {{"Input", {padded}}},
                  {{"axes", Widths{1}}, {"starts", Widths{first}}, {"ends", Widths{first + run}}}));
      first += run + PaddingOf(run);
    }
    const OpDesc join = {BuiltInType("concat"), {{"X", parts}}, {{"Out", {name}}}, {{"axis", 1}}};
    e_.after.push_back(parts.size() == 1 ? AssignOp(parts[0], name) : join);
    return padded;
  }

  Names Outputs() {
    Names outputs;
    for (size_t i = 0; i < rows_.outputs.size(); ++i)
      outputs.push_back(PaddedResult(e_.scan.outputs[i].outer, rows_.outputs[i]));
    return outputs;
  }

  ScanEditor& e_;
  const RowGraph rows_;
  const Cuts cuts_;
  const Expansion expansion_;
};

void Compile(ScanEditor& editor) {
  try {
    Installer(editor).Install();
    editor.replaced = true;
    editor.report().path = LoopReport::Path::kCell;
  } catch (const Obstacle& obstacle) {
    editor.before.clear();
    // The pass for parallel scans may have left a reason of its own.
    std::string& text = editor.report().obstacle;
    text = text.empty() ? obstacle.reason : Format("{}; {}", obstacle.reason, text);
  }
}

}  // namespace
}  // namespace lodflow::cells

void lodflow::CompileCells(Loops& loops) { EditScans(loops, cells::Compile); }
