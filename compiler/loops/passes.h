// The passes of the loop compiler, in the order in which they run. Each leaves a program with the
// same results, and the file of each opens with an example. There, `@scan(xt in x)` is short for a
// scan (scan.h) whose step sees the rows of x as xt.
#pragma once

#include "compiler/loops/loops.h"
#include "framework/analysis/use_def.h"

namespace lodflow {

struct Loops {
  LoopReport& ReportOf(OpDesc::Origin origin) {
    for (LoopReport& report : reports) {
      if (report.origin.block == origin.block && report.origin.index == origin.index) return report;
    }
    return reports.emplace_back(LoopReport{origin});
  }

  ProgramDesc& program;
  NameSet kept;
  NameSet feeds;
  CellOptions cells;
  std::vector<LoopReport> reports;
  /// Most passes leave most loops alone, and so can use the analysis of the pass before.
  UseDefCache analyses;
};

/// Thrown inside a pass that has to leave a loop as it is.
struct Obstacle {
  std::string reason;
};

/// A `while` that walks along a rank table becomes a scan (scan.h).
void RaiseLoops(Loops& loops);
/// A scan over reversed sequences becomes a reversed scan.
void FoldReversals(Loops& loops);
/// Dropout becomes a multiplication by a step input, which holds the masks that it would have
/// drawn.
void DrawMasksAhead(Loops& loops);
/// What is the same at every step runs before the scan.
void HoistLoopInvariants(Loops& loops);
/// A scan that is affine and elementwise in its states becomes a parallel scan.
void CompileLinearScans(Loops& loops);
/// What depends on no state runs before the scan, on the whole batch.
void HoistFromScans(Loops& loops);
/// concat(x, h) · W becomes x · W₁ + h · W₂, of which the first can be hoisted.
void SplitProducts(Loops& loops);
/// What no state depends on runs after the scan, on the whole batch.
void SinkFromScans(Loops& loops);
/// As CompileLinearScans, for a step whose gates it could not take in, and which have now moved
/// out.
void CompileBareLinearScans(Loops& loops);
/// A scan whose step is GEMMs and work within rows becomes a cell of the recurrent engine.
void CompileCells(Loops& loops);
/// A cell adds a bias at no cost, so HoistFromScans leaves biases in the step. This hoists them
/// from the scans that did not become cells.
void HoistBiases(Loops& loops);
/// Such a scan then becomes a `while` again.
void LowerScans(Loops& loops);
/// A time-major batch that meets only cells and row-wise operators is not reordered.
void KeepTimeMajor(Loops& loops);

}  // namespace lodflow
