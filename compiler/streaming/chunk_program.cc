#include "compiler/streaming/chunk_program.h"

#include "compiler/fluid/canonicalize.h"
#include "compiler/loops/passes.h"
#include "compiler/streaming/chunk_rewriter.h"
#include "framework/analysis/dead_code.h"

namespace lodflow {
namespace {

// The operators that prepare such a loop would otherwise take the blame.
void RefuseLoopsThatAreNoScans(Loops& loops) {
  for (const OpDesc& op : loops.program.blocks[0].ops) {
    LODFLOW_CHECK(op.type != "while", "{} is no scan along the sequences: {}", op.Where(),
                  loops.ReportOf(op.origin).obstacle);
  }
}

}  // namespace

// Loops are raised to scans, whose states are explicit, and lowered again. The result is thus an
// ordinary program, which is compiled as any other.
ChunkProgram ToChunks(ProgramDesc program, const Names& fetches, int window) {
  ChunkProgram result = {Canonicalize(std::move(program), OwnBackward::kRemove)};
  result.inputs = InputsOf(result.program);
  NameSet roots(fetches.begin(), fetches.end());
  Loops whole = {result.program, roots, {result.inputs.begin(), result.inputs.end()}};
  RaiseLoops(whole);
  RemoveDeadOperators(result.program, roots);
  RefuseLoopsThatAreNoScans(whole);

  const ProgramDesc raised = result.program;
  const UseDef original(raised);
  ChunkRewriter rewriter(result, original, fetches, window);
  for (const OpDesc& op : rewriter.old_ops()) rewriter.Rewrite(op);
  rewriter.Finish(fetches);

  roots = {result.fetches.begin(), result.fetches.end()};
  for (const ChunkProgram::State& state : result.states) roots.insert(state.next);
  Loops chunked = {result.program, roots, whole.feeds};
  LowerScans(chunked);
  ShapeInference::FillDeclarations(result.program);
  return result;
}

}  // namespace lodflow
