#include "compiler/pipeline.h"

#include <algorithm>

#include "compiler/distributed/data_parallel.h"
#include "compiler/fluid/canonicalize.h"
#include "compiler/passes/defer_weight_gradients.h"
#include "compiler/passes/fold_constants.h"
#include "compiler/passes/fuse_convolutions.h"
#include "compiler/passes/fuse_copies.h"
#include "compiler/passes/fuse_elementwise.h"
#include "compiler/passes/fuse_epilogues.h"
#include "compiler/passes/pair_operators.h"
#include "compiler/precision/passes.h"
#include "compiler/training/check_updates.h"
#include "compiler/training/optimizers.h"
#include "compiler/training/split.h"
#include "framework/analysis/dead_code.h"
#include "framework/autodiff/backward.h"

namespace lodflow {
namespace {

// The result so far, and what one pass leaves for a later one.
struct Compilation : CompiledProgram {
  const CompileRequest& request;
  const Goal& goal;
  const PassObserver& observer;
  Names feeds;
  /// What backward differentiates: at first the goal's loss.
  std::string objective;
  /// The variables of which a rank has only its own rows.
  NameSet shards;
  /// The variables whose gradient the caller gets, and the parameters that the optimizer updates.
  Names wanted;
  Names trained;

  /// The variables that the caller reads, or reads the gradient of. No pass may remove them.
  NameSet Results() const {
    NameSet results(goal.fetches.begin(), goal.fetches.end());
    for (const std::string& name : goal.fetches) results.insert(ForwardName(name).value_or(name));
    results.insert(goal.pull_back_to.begin(), goal.pull_back_to.end());
    results.insert({goal.loss, objective, accumulated.loss});
    for (const auto& [feed, total] : accumulated.next) results.insert(total);
    results.erase(kGradientNorm);
    return results;
  }
  NameSet ResultsAndFeeds() const {
    NameSet visible = Results();
    visible.insert(feeds.begin(), feeds.end());
    return visible;
  }
  /// What a run hands out, at its end or at a @suspend.
  Names Fetched() const {
    Names fetched = fetches;
    if (!goal.pull_back_to.empty())
      fetched.insert(fetched.end(), goal.fetches.begin(), goal.fetches.end());
    return fetched;
  }
};

// When a pass runs.

using Request = const CompileRequest&;
bool Always(Request /*r*/) { return true; }
bool IfOptimized(Request r) { return r.optimize; }
bool IfFused(Request r) { return r.optimize && r.fuse; }
bool IfLoopsCompiled(Request r) { return IfFused(r) && r.loops != LoopForm::kPlain; }
bool IfSplit(Request r) { return !r.goal.pull_back_to.empty(); }
bool IfDifferentiated(Request r) { return !r.goal.loss.empty() || IfSplit(r); }
bool IfOptimizedBackward(Request r) { return IfOptimized(r) && IfDifferentiated(r); }
bool IfInferredOnHost(Request r) { return IfFused(r) && r.on_host && !IfDifferentiated(r); }
bool IfSpecialized(Request r) {
  return IfFused(r) && !r.fixed_feeds.empty() && !IfDifferentiated(r);
}
bool IfBatched(Request r) { return !r.batched_feeds.empty(); }
bool IfCopiesFuse(Request r) { return IfSpecialized(r) && (r.on_host || IfBatched(r)); }
bool IfTrained(Request r) { return r.goal.optimizer.has_value(); }
bool IfAccumulated(Request r) { return r.accumulation != Accumulation::kNone; }
bool IfUpdated(Request r) { return IfTrained(r) && Commits(r.accumulation); }
bool IfQuantized(Request r) { return IfInferredOnHost(r) && r.narrow_type; }
// Gradients would underflow in float16.
bool IfMixed(Request r) {
  return IfFused(r) && !r.on_host && r.narrow_type &&
         (!IfDifferentiated(r) || r.narrow_type == DataType::kBFloat16);
}
bool IfMixedInference(Request r) { return IfMixed(r) && !IfDifferentiated(r); }
bool IfSavedOnGpu(Request r) { return IfOptimizedBackward(r) && !r.on_host && r.narrow_type; }
bool IfDistributed(Request r) { return IfTrained(r) && r.ranks > 0; }
bool IfGradientsShared(Request r) { return IfDistributed(r) && IfUpdated(r); }
bool IfDepthsMatter(Request r) {
  return IfLoopsCompiled(r) || IfDistributed(r) || IfAccumulated(r);
}
bool IfWritable(Request r) { return !r.goal.read_only; }

// The passes that take more than one call.

void Canonical(Compilation& c) {
  const OwnBackward own = IfDifferentiated(c.request) ? OwnBackward::kRemove : OwnBackward::kAdopt;
  c.program = Canonicalize(std::move(c.program), own);
  CheckFeeds(c.program, c.feeds, c.Results());
}

// Later passes rely on LoD depths, which in a program of Fluid's are only hints.
void DeclareDepths(Compilation& c) {
  if (!c.program.IsFluids()) return;
  for (const auto& [name, levels] : c.request.feeds) {
    VarDesc* var = c.program.blocks[0].FindVar(name);
    if (var != nullptr) var->lod_level = std::max(var->lod_level, levels);
  }
}

void Shard(Compilation& c) {
  for (const std::string& name : c.feeds) {
    const VarDesc& var = *c.program.blocks[0].FindVar(name);
    if (!var.persistable && !IsTotal(name) && var.dims.AtLeast1D()[0] == kUnknown)
      c.sharded_feeds.push_back(name);
  }
  LODFLOW_CHECK(!c.sharded_feeds.empty(),
                "there is nothing to shard between ranks: no feed is declared with -1 rows");
  ShardedForward sharded =
      ShardForward(c.program, c.sharded_feeds, c.objective, c.Results(), c.request.ranks);
  c.objective = std::move(sharded.objective);
  c.shards = std::move(sharded.shards);
  c.warning = std::move(sharded.warning);
}

void SumLoss(Compilation& c) {
  Totals& totals = c.accumulated;
  c.objective = Within(Format("cannot accumulate the gradient of '{}'", c.goal.loss), [&] {
    return AccumulateLoss(c.program, c.goal.loss, c.feeds, *c.goal.optimizer, totals);
  });
  c.feeds.insert(c.feeds.end(), totals.fed.begin(), totals.fed.end());
  std::ranges::replace(c.fetches, c.goal.loss, totals.loss);
  if (totals.part == Accumulation::kCotangents || totals.part == Accumulation::kLast)
    c.wanted = totals.differentiable;
}

void SumMicroBatches(Compilation& c) {
  Totals& totals = c.accumulated;
  AccumulateGradients(c.program, c.trained, std::max(c.request.ranks, 1), totals);
  if (IfUpdated(c.request)) return;
  // The cotangents must come from the random numbers that the last micro-batch will draw, for all
  // it fetches.
  const bool ends_pass = totals.part == Accumulation::kCotangents;
  std::erase_if(c.fetches, [&](const std::string& name) {
    return !ends_pass || name == kGradientNorm || ForwardName(name);
  });
  NameSet changed = AccessOfBlock(c.program, 0).writes;
  changed.insert(c.feeds.begin(), c.feeds.end());
  for (const std::string& name : changed) {
    if (!ends_pass && c.program.FindVar(name)->persistable) totals.next[name] = name;
  }
  for (const auto& [feed, total] : totals.next) c.fetches.push_back(total);
}

void Prune(Compilation& c) {
  RemoveDeadOperators(c.program, c.Results());
  RemoveUnusedVariables(c.program, c.ResultsAndFeeds());
}

void LoopPasses(Compilation& c) {
  c.loops = CompileLoops(c.program, c.Results(), {c.feeds.begin(), c.feeds.end()}, c.observer,
                         {.compensated = c.request.loops == LoopForm::kCompiledForLongSequences,
                          .narrow_gates = IfSavedOnGpu(c.request)});
}

void Split(Compilation& c) {
  c.objective = AppendSuspend(c.program, c.goal.fetches);
  c.fetches.clear();
  std::ranges::transform(c.goal.pull_back_to, std::back_inserter(c.fetches), GradientName);
}

void Differentiate(Compilation& c) {
  for (const std::string& fetch : c.fetches) {
    const std::string name = ForwardName(fetch).value_or("");
    if (fetch == GradientName(name)) c.wanted.push_back(name);
  }
  BackwardRequest request = {.loss = c.objective, .wanted = c.wanted, .feeds = c.feeds};
  if (c.goal.optimizer) {
    request.parameters = TrainableParameters(c.program, *c.goal.optimizer);
    PreferSparseGradients(c.program, *c.goal.optimizer, IfDistributed(c.request));
  }
  c.trained = AppendBackward(c.program, request);
}

void Update(Compilation& c) {
  LODFLOW_CHECK(!c.trained.empty(),
                "nothing to train: '{}' depends on no floating parameter that "
                "is neither frozen nor has stop_gradient",
                c.goal.loss);
  // The optimizer's state needs the sizes that a declaration may leave open.
  for (const std::string& name : c.trained) {
    Dims& dims = c.program.blocks[0].FindVar(name)->dims;
    if (dims.Product() != kUnknown) continue;
    const auto shape = c.request.parameter_shapes.find(name);
    LODFLOW_CHECK(shape != c.request.parameter_shapes.end(),
                  "cannot train '{}': nothing has set it", name);
    if (MayEqual(dims, shape->second)) dims = shape->second;
  }
  c.optimizer_state = AppendOptimizer(c.program, c.trained, *c.goal.optimizer,
                                      std::ranges::count(c.fetches, kGradientNorm) > 0);
}

void AllReduce(Compilation& c) {
  NameSet replicated(c.trained.begin(), c.trained.end());
  replicated.insert(c.wanted.begin(), c.wanted.end());
  std::erase_if(replicated,
                [&](const std::string& name) { return c.shards.contains(name) || IsTotal(name); });
  SumGradients(c.program, {replicated.begin(), replicated.end()});
  c.fetches = GatherFetches(c.program, c.fetches, c.shards);
}

struct Pass {
  std::string_view name;
  bool (*applies)(Request);
  void (*run)(Compilation&);
};

// A pass that changes the forward computation comes before "backward", which then differentiates
// what it has made. The horizontal fusions come after, so that they join gradient operators too.
using C = Compilation&;
constexpr Pass kPasses[] = {
    {"canonicalize", Always, Canonical},
    {"freeze-state", IfTrained, [](C c) { FreezeState(c.program, *c.goal.optimizer); }},
    {"fold-constants", IfSpecialized,
     [](C c) { FoldConstants(c.program, c.request.fixed_feeds, c.Results()); }},
    {"fuse-copies", IfCopiesFuse,
     [](C c) { FuseCopies(c.program, c.Results(), IfBatched(c.request)); }},
    {"prune", IfSpecialized, Prune},
    {"batch", IfBatched,
     [](C c) { c.batching = BatchExamples(c.program, c.request.batched_feeds, c.fetches); }},
    {"declare-depths", IfDepthsMatter, DeclareDepths},
    {"accumulate-loss", IfAccumulated, SumLoss},
    {"shard", IfDistributed, Shard},
    {"loops", IfLoopsCompiled, LoopPasses},
    {"fuse-epilogues", IfFused, [](C c) { FuseEpilogues(c.program, c.ResultsAndFeeds()); }},
    {"quantize", IfQuantized,
     [](C c) { QuantizeDynamically(c.program, *c.request.narrow_type, c.ResultsAndFeeds()); }},
    {"mixed-precision", IfMixed,
     [](C c) {
       UseMixedPrecision(c.program, *c.request.narrow_type, c.ResultsAndFeeds(),
                         IfDifferentiated(c.request));
     }},
    {"cuda-graphs", IfMixedInference,
     [](C c) { GroupIntoCudaGraphs(c.program, *c.request.narrow_type, c.ResultsAndFeeds()); }},
    {"fuse-elementwise", IfFused, [](C c) { FuseElementwise(c.program, c.ResultsAndFeeds()); }},
    {"fuse-convolutions", IfInferredOnHost,
     [](C c) { FuseConvolutions(c.program, c.ResultsAndFeeds()); }},
    {"split", IfSplit, Split},
    {"backward", IfDifferentiated, Differentiate},
    {"accumulate-gradients", IfAccumulated, SumMicroBatches},
    {"optimizer", IfUpdated, Update},
    {"defer-weight-gradients", IfOptimizedBackward, [](C c) { DeferWeightGradients(c.program); }},
    {"round-saved-values", IfSavedOnGpu,
     [](C c) { RoundSavedValues(c.program, c.ResultsAndFeeds()); }},
    {"pair-cells", IfOptimized, [](C c) { PairOperators(c.program, c.Fetched()); }},
    {"pair-gemms", IfFused, [](C c) { PairGemms(c.program, c.Fetched()); }},
    {"all-reduce", IfGradientsShared, AllReduce},
    {"check-updates", IfWritable, [](C c) { CheckUpdates(c.program); }},
};

}  // namespace

CompiledProgram Compile(ProgramDesc program, const CompileRequest& request,
                        const PassObserver& observer) {
  Compilation c = {{std::move(program), request.goal.fetches}, request, request.goal, observer};
  c.objective = request.goal.loss;
  c.accumulated.part = request.accumulation;
  for (const auto& [name, levels] : request.feeds) {
    IsTotal(name) ? void(c.accumulated.fed.insert(name)) : c.feeds.push_back(name);
  }
  for (const Pass& pass : kPasses) {
    if (!pass.applies(request)) continue;
    pass.run(c);
    if (observer) observer(pass.name, c.program);
  }
  return std::move(static_cast<CompiledProgram&>(c));
}

}  // namespace lodflow
