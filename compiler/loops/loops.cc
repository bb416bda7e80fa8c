#include "compiler/loops/loops.h"

#include "compiler/loops/passes.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/dead_code.h"
#include "framework/analysis/inference.h"

namespace lodflow {
namespace {

constexpr std::pair<std::string_view, void (*)(Loops&)> kPasses[] = {
    {"raise", RaiseLoops},          {"reverse", FoldReversals},
    {"masks", DrawMasksAhead},      {"invariants", HoistLoopInvariants},
    {"linear", CompileLinearScans}, {"hoist", HoistFromScans},
    {"products", SplitProducts},    {"hoist", HoistFromScans},
    {"sink", SinkFromScans},        {"linear", CompileBareLinearScans},
    {"cells", CompileCells},        {"biases", HoistBiases},
    {"lower", LowerScans},          {"time-major", KeepTimeMajor}};

void RunPasses(Loops& loops, const NameSet& roots, const PassObserver& after) {
  RemoveDeadOperators(loops.program, roots);
  for (const auto& [name, pass] : kPasses) {
    pass(loops);
    RemoveDeadOperators(loops.program, roots);
    if (after) after(name, loops.program);
  }
  ShapeInference::FillDeclarations(loops.program);
}

}  // namespace

std::vector<LoopReport> CompileLoops(ProgramDesc& program, const NameSet& kept,
                                     const NameSet& feeds, const PassObserver& after,
                                     CellOptions cells) {
  Loops loops = {program, kept, feeds, cells};
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    if (op.type == "while") loops.ReportOf(op.origin).obstacle = "no result needs it";
  });
  if (loops.reports.empty()) return loops.reports;

  NameSet roots = kept;
  roots.insert(feeds.begin(), feeds.end());
  const ProgramDesc as_written = program;
  try {
    RunPasses(loops, roots, after);
  } catch (const Error& error) {
    program = as_written;
    for (LoopReport& report : loops.reports) {
      report = {.origin = report.origin,
                .obstacle = Format("the passes cannot handle this program: {}", error.what())};
    }
  }
  return loops.reports;
}

std::string ToString(const LoopReport& report) {
  constexpr std::string_view kPaths[] = {
      "runs on the plain path", "runs step by step", "runs on the whole batch, with no loop",
      "runs as a cell of the recurrent engine", "runs as a parallel scan"};
  std::string text = Format("block {}, operator {}: {}", report.origin.block, report.origin.index,
                            kPaths[static_cast<int>(report.path)]);
  if (report.path != LoopReport::Path::kPlain) {
    text += Format("\n  operators moved before the loop: {}; after it: {}", report.moved_before,
                   report.moved_after);
  }
  return report.obstacle.empty() ? text : Format("{}\n  obstacle: {}", text, report.obstacle);
}

}  // namespace lodflow
