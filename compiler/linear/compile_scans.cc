// Lowering of a scan that is affine and elementwise in its states to a parallel scan
// (operators/scan/linear_scan.h), with its gates fused in:
//
//   y = @scan(xt in x, h from h0)              p = mul(x, w)
//       a = sigmoid(mul(xt, w))        =>      y = @linear_scan(X=[p, x], Initial=h0)
//       next = a h + (1 - a) xt
//
// It first hoists and sinks only what it cannot take in. If that leaves a step that it cannot take
// either, it tries again with all else moved out too.
#include "compiler/cells/end_states.h"
#include "compiler/linear/elements.h"
#include "compiler/linear/fusible.h"
#include "framework/gradient.h"
#include "framework/origin.h"

namespace lodflow::linear {
namespace {

void Install(ScanEditor& e) {
  const cells::RowGraph rows = cells::Trace(e, cells::Ranks::kAny);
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
  for (const Scan::State& state : e.scan.states) {
    if (scan.state_shapes.emplace_back(row_shape(state.old)) != row_shape(state.next))
      throw Obstacle{Format("the state '{}' changes its shape", state.old)};
  }
  for (const auto& [outer, inner] : e.scan.outputs) {
    outputs.push_back(outer);
    scan.output_shapes.push_back(row_shape(inner));
  }

  const cells::FirstStates first(e, !inputs.empty());
  OpDesc op = {
      "@linear_scan",
      {{"Like", {e.scan.like}}, {"X", inputs}, {"Constants", constants}, {"Initial", first.names}},
      {{"Out", outputs}},
      {{"code", Encode(scan)}, {"reverse", e.scan.reverse}, {"ranked", first.ranked}},
      e.scan.origin};
  op.SetAttr(kStandsFor, OpDesc{.type = "while", .origin = op.origin}.Where());
  if (!first.ranked)
    op.SetOutput("Final", cells::TakeOverLastStates(
                              e, [](const std::string& name, size_t) { return name; }));
  e.before.push_back(std::move(op));
}

void TryToInstall(ScanEditor& editor) {
  if (!FusibleValues(editor)) return;
  try {
    Install(editor);
    editor.replaced = true;
    editor.report().path = LoopReport::Path::kParallelScan;
    editor.report().obstacle.clear();
  } catch (const Obstacle& obstacle) {
    editor.before.clear();
    editor.report().obstacle = obstacle.reason;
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
