// Lowering of a scan that is affine and elementwise in its states to a parallel scan
// (operators/scan/linear_scan.h), with its gates fused in:
//
//   y = @scan(xt in x, h from h0)              p = mul(x, w)
//       a = sigmoid(mul(xt, w))        =>      y = @linear_scan(X=[p, x], Initial=h0)
//       next = a h + (1 - a) xt
//
// It first hoists and sinks only what it cannot take in. If that leaves a step that it cannot take
// either, it tries again with all else moved out too. Each group of states (recurrence.h) becomes
// an operator of its own, which is loop fission. A state that is computed from a smaller one may
// run after it, and take its old values as an input.
#include <numeric>

#include "compiler/cells/end_states.h"
#include "compiler/linear/elements.h"
#include "compiler/linear/fusible.h"
#include "compiler/linear/recurrence.h"
#include "framework/gradient.h"
#include "framework/origin.h"

namespace lodflow::linear {
namespace {

// The positions of some of a scan's states and outputs.
struct Group {
  std::vector<int> states, outputs;
  std::vector<int> exported;  // Its states that later groups read.
};

// Each comes after those that it reads.
std::vector<Group> GroupsOf(const ScanEditor& e, bool chained) {
  const Recurrence recurrence(e, chained);
  const std::vector<Scan::State>& states = e.scan.states;
  std::vector<int> by_size(states.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::sort(by_size, {},
                    [&](int s) { return std::pair(chained ? RowSize(e, states[s].old) : 0, s); });
  const auto own_group = [&](int s) { return *recurrence.GroupsOf({states[s].old}).begin(); };
  std::map<int, size_t> positions;
  for (const int s : by_size) positions.emplace(own_group(s), positions.size());

  std::vector<Group> groups(positions.size());
  const auto last_source = [&](const std::string& name) {
    size_t last = 0;
    for (const int source : recurrence.GroupsOf({name}))
      last = std::max(last, positions.at(source));
    return last;
  };
  for (int s = 0; s < std::ssize(states); ++s) {
    const size_t position = positions.at(own_group(s));
    if (last_source(states[s].next) > position)
      throw Obstacle{"states of different sizes depend on each other"};
    groups[position].states.push_back(s);
    if (chained && position + 1 < groups.size()) groups[position].exported.push_back(s);
  }
  for (int k = 0; k < std::ssize(e.scan.outputs); ++k) {
    const std::string& output = e.scan.outputs[k].inner;
    if (!chained && recurrence.GroupsOf({output}).size() > 1)
      throw Obstacle{"an output combines states of different sizes"};
    groups[last_source(output)].outputs.push_back(k);
  }
  return groups;
}

template <class Item>
std::vector<Item> Chosen(const std::vector<Item>& items, const std::vector<int>& positions) {
  std::vector<Item> chosen(positions.size());
  std::ranges::transform(positions, chosen.begin(), [&](int k) { return items[k]; });
  return chosen;
}

// It still lacks its first and last states. The states that it exports become inputs in `all`.
OpDesc OperatorFor(ScanEditor& e, cells::RowGraph& all, const Group& group) {
  cells::RowGraph rows = all;
  rows.states = Chosen(all.states, group.states);
  rows.outputs = Chosen(all.outputs, group.outputs);
  for (const int s : group.exported) rows.outputs.push_back(all.states[s].old);
  ElementStep step = Scalarize(rows);
  DeriveFormulas(step);

  scan::LinearScan& scan = step.scan;
  const auto row_shape = [&](const std::string& name) {
    const Dims& dims = e.ShapeOf(name).dims();
    return std::vector<int64_t>(dims.begin() + 1, dims.end());
  };
  Names inputs, constants, outputs;
  for (const int row : step.input_rows) {
    inputs.push_back(rows.rows[row].name);
    scan.input_shapes.push_back(rows.rows[row].sizes);
  }
  for (const int row : step.constant_rows) {
    constants.push_back(rows.rows[row].name);
    scan.constant_shapes.push_back(rows.rows[row].sizes);
  }
  for (const Scan::State& state : Chosen(e.scan.states, group.states)) {
    if (scan.state_shapes.emplace_back(row_shape(state.old)) != row_shape(state.next))
      throw Obstacle{Format("the state '{}' changes its shape", state.old)};
  }
  for (const auto& [outer, inner] : Chosen(e.scan.outputs, group.outputs)) {
    outputs.push_back(outer);
    scan.output_shapes.push_back(row_shape(inner));
  }
  for (const int s : group.exported) {
    const std::string& old = e.scan.states[s].old;
    cells::Row& row = all.rows[all.states[s].old];
    row.kind = cells::Row::Kind::kInput;
    row.name = outputs.emplace_back(e.NewOuter(old));
    row.sizes = scan.output_shapes.emplace_back(row_shape(old));
  }
  OpDesc op = {"@linear_scan",
               {{"Like", {e.scan.like}}, {"X", inputs}, {"Constants", constants}},
               {{"Out", outputs}},
               {{"code", Encode(scan)}, {"reverse", e.scan.reverse}},
               e.scan.origin};
  op.SetAttr(kStandsFor, OpDesc{.type = "while", .origin = op.origin}.Where());
  return op;
}

void Install(ScanEditor& e, cells::RowGraph rows, const std::vector<Group>& groups) {
  Ops ops;
  for (const Group& group : groups) ops.push_back(OperatorFor(e, rows, group));

  const cells::FirstStates first(
      e, std::ranges::none_of(ops, [](const OpDesc& op) { return op.Input("X").empty(); }));
  const auto as_named = [](const std::string& name, size_t /*state*/) { return name; };
  const Names finals = first.ranked ? Names() : cells::TakeOverLastStates(e, as_named);
  for (size_t k = 0; k < ops.size(); ++k) {
    ops[k].SetInput("Initial", Chosen(first.names, groups[k].states));
    ops[k].SetAttr("ranked", first.ranked);
    if (!first.ranked) ops[k].SetOutput("Final", Chosen(finals, groups[k].states));
    e.before.push_back(std::move(ops[k]));
  }
}

// A chain of scans stores more, and so is the second choice.
void Install(ScanEditor& e) {
  CheckElementwise(e);
  const cells::RowGraph rows = cells::Trace(e, cells::Ranks::kAny);
  const std::vector<Group> groups = GroupsOf(e, false);
  try {
    Install(e, rows, groups);
  } catch (const Obstacle&) {
    const std::vector<Group> chain = GroupsOf(e, true);
    if (chain.size() == groups.size()) throw;
    Install(e, rows, chain);
  }
}

// Only a step that looks affine is told why it stays.
void TryToInstall(ScanEditor& editor) {
  if (!editor.scan.flat || editor.scan.states.empty()) return;
  LoopReport& report = editor.report();
  report.obstacle.clear();
  try {
    Install(editor);
    editor.replaced = true;
    report.path = LoopReport::Path::kParallelScan;
  } catch (const Obstacle& obstacle) {
    editor.before.clear();
    if (Recurrence(editor).LooksAffine())
      report.obstacle = Format("{}, so the loop is not a parallel scan", obstacle.reason);
  }
}

}  // namespace
}  // namespace lodflow::linear

namespace lodflow {

void CompileLinearScans(Loops& loops) {
  for (const auto move_out : {HoistAllBut, SinkAllBut}) {
    EditScans(loops, [&](ScanEditor& editor) {
      if (const std::optional<NameSet> fusible = linear::FusibleValues(editor))
        move_out(editor, *fusible);
    });
  }
  EditScans(loops, linear::TryToInstall);
}

void CompileBareLinearScans(Loops& loops) { EditScans(loops, linear::TryToInstall); }

}  // namespace lodflow
