// The compiler's one entrance. It turns a verified program into one that the planner takes, by the
// table of passes in pipeline.cc. It reads no parameter and changes no model.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "compiler/loops/loops.h"
#include "compiler/streaming/batching.h"
#include "compiler/training/accumulation.h"
#include "framework/goal.h"
#include "framework/lod_tensor.h"

namespace lodflow {

/// The name and LoD depth of each feed.
using FeedSignature = std::map<std::string, int>;

enum class LoopForm : uint8_t {
  kCompiled,
  /// Cells add up their gradients by compensated summation, which is slower.
  kCompiledForLongSequences,
  kPlain,
};

struct CompileRequest {
  Goal goal;
  FeedSignature feeds;
  /// False selects the plain path, on which only the passes that the goal needs run.
  bool optimize = true;
  /// False keeps the result of each of the user's operators, as the check for NaN needs.
  bool fuse = true;
  LoopForm loops = LoopForm::kCompiled;
  /// The number of processes that train together, or 0 if the model is not distributed.
  int ranks = 0;
  /// The shapes of those parameters whose declarations leave a size open.
  std::map<std::string, Dims> parameter_shapes;
  /// Whether the program is to run on the CPU.
  bool on_host = false;
  /// If there are any, the program need serve only feeds of these shapes, and of these values where
  /// a tensor has memory.
  Batch fixed_feeds;
  /// If there are any, the program is to take many examples of those shapes at once, and these are
  /// the feeds in which they differ.
  Names batched_feeds;
  /// What a pass may round to: int8 or bfloat16 on the CPU, and float16 or bfloat16 on a GPU.
  std::optional<DataType> narrow_type;
  /// The part that this run has in a step from several micro-batches.
  Accumulation accumulation = Accumulation::kNone;
};

struct CompiledProgram {
  ProgramDesc program;
  /// What to fetch at the end of the program: the goal's fetches, perhaps under other names, or for
  /// a split program the gradients.
  Names fetches;
  /// For a micro-batch. Unless it commits, the fetches end with the totals for the next, in order.
  Totals accumulated;
  /// The path that each loop takes.
  std::vector<LoopReport> loops;
  /// The first values of the variables that the optimizer keeps.
  Batch optimizer_state;
  /// The feeds of which each rank takes only its shard.
  Names sharded_feeds;
  Batching batching;
  /// Something that the user should hear, if anything.
  std::string warning;
};

/// `observer` is shown the program after each pass that runs.
CompiledProgram Compile(ProgramDesc program, const CompileRequest& request,
                        const PassObserver& observer = {});

}  // namespace lodflow
