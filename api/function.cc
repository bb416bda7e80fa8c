#include "api/function.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <list>
#include <mutex>

#include "api/distributed/distributed.h"
#include "api/distributed/shards.h"
#include "compiler/distributed/data_parallel.h"
#include "compiler/fluid/canonicalize.h"
#include "compiler/loops/loops.h"
#include "compiler/passes/defer_weight_gradients.h"
#include "compiler/passes/fuse_elementwise.h"
#include "compiler/passes/fuse_epilogues.h"
#include "compiler/passes/pair_operators.h"
#include "compiler/training/check_updates.h"
#include "compiler/training/optimizers.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/suggestion.h"
#include "framework/autodiff/backward.h"
#include "platform/cpu/offsets.h"

namespace lodflow {

struct Function::Shared {
  // The name and LoD depth of each feed.
  using Signature = std::vector<std::pair<std::string, int>>;
  enum class Loops : uint8_t { kCompiled, kCompiledForLongSequences, kPlain };
  struct Planned {
    Signature signature;
    Loops loops;
    std::shared_ptr<PreparedProgram> plan;
    Names cut;  // The feeds of which a rank takes a share.
  };

  Loops FastestFor(const Batch& feeds) const {
    const Options& options = executor->options();
    if (!options.optimize || options.check_nan || program->blocks.size() == 1) return Loops::kPlain;
    // Up to this many steps, a float32 sum loses at most about two of its seven digits.
    constexpr int64_t kShort = 1024;
    for (const auto& [name, tensor] : feeds) {
      for (int level = 0; !goal.loss.empty() && level < tensor.NumLevels(); ++level) {
        if (simd::LongestStep(tensor.lod()[level]) > kShort)
          return Loops::kCompiledForLongSequences;
      }
    }
    return Loops::kCompiled;
  }

  // The plain path is the specification, so it has the last word on a failure. A failed run has
  // changed nothing, and can be repeated.
  template <class Attempt>
  void ElsePlain(Loops first, const Attempt& attempt) {
    if (first == Loops::kPlain) return attempt(first);
    try {
      attempt(first);
    } catch (const Error& error) {
      attempt(Loops::kPlain);
      if (!warned.exchange(true)) {
        Warn(Format("a loop runs on the plain path, since its compiled form fails: {}",
                    error.what()));
      }
    }
  }

  const Planned& PlanFor(const Batch& feeds, Loops loops) {
    const std::lock_guard lock(mutex);
    const auto alike = [](const Signature::value_type& known, const Batch::value_type& feed) {
      return known.first == feed.first && known.second == feed.second.NumLevels();
    };
    for (const Planned& planned : plans) {
      if (planned.loops == loops && std::ranges::equal(planned.signature, feeds, alike))
        return planned;
    }
    Names names;
    Planned planned = {.loops = loops};
    for (const auto& [name, tensor] : feeds)
      planned.signature.emplace_back(names.emplace_back(name), tensor.NumLevels());
    if (IsDataParallel()) planned.cut = ShardedFeeds(*program, feeds);
    ElsePlain(loops, [&](Loops form) { planned.plan = Prepare(names, planned.cut, feeds, form); });
    const ForkGuard whole;
    return plans.emplace_back(std::move(planned));
  }

  std::shared_ptr<PreparedProgram> Prepare(const Names& names, const Names& cut, const Batch& feeds,
                                           Loops loops) {
    ProgramDesc working =
        Canonicalize(*program, goal.loss.empty() ? OwnBackward::kAdopt : OwnBackward::kRemove);
    CheckFeeds(working, names, Visible(goal.loss, {}));
    if (goal.optimizer) FreezeState(working, *goal.optimizer);
    ShardedForward shared = {.objective = goal.loss};
    if (IsDataParallel()) shared = Share(working, cut, feeds);
    const std::string& loss = shared.objective;
    const bool optimize = executor->options().optimize;
    // The check for NaN must see the result of each of the user's operators.
    const bool merges = optimize && !executor->options().check_nan;
    if (loops != Loops::kPlain) {
      DeclareDepths(working, feeds);
      CompileLoops(working, Visible(loss, {}), {names.begin(), names.end()}, {},
                   loops == Loops::kCompiledForLongSequences);
    }
    if (optimize) FuseEpilogues(working, Visible(loss, names));
    if (merges) FuseElementwise(working, Visible(loss, names));
    Names differentiated = loss.empty() ? Names() : Differentiate(working, loss, names, feeds);
    if (optimize && !goal.loss.empty()) DeferWeightGradients(working);
    if (optimize) PairOperators(working, goal.fetches);
    if (merges) PairGemms(working, goal.fetches);
    Names fetches = goal.fetches;
    if (IsDataParallel()) {
      std::erase_if(differentiated, [&](const auto& name) { return shared.shards.contains(name); });
      SumGradients(working, differentiated);
      fetches = GatherFetches(working, goal.fetches, shared.shards);
    }
    if (!goal.read_only) CheckUpdates(working);
    return executor->Prepare(working, names, fetches, &own, goal.read_only);
  }

  bool IsDataParallel() const { return goal.optimizer && executor->options().distributed; }

  ShardedForward Share(ProgramDesc& working, const Names& cut, const Batch& feeds) const {
    LODFLOW_CHECK(!cut.empty(),
                  "there is nothing to share between ranks: no feed is declared with -1 rows");
    DeclareDepths(working, feeds);
    const ProcessGroup& ranks = ProcessGroup::Get();
    ShardedForward shared =
        ShardForward(working, cut, goal.loss, Visible(goal.loss, {}), ranks.size());
    if (!shared.warning.empty() && ranks.rank() == 0) Warn(shared.warning);
    return shared;
  }

  void StepTogether(const Batch& feeds, std::vector<LoDTensor>& results) {
    const Planned& planned = PlanFor(feeds, FastestFor(feeds));
    ProcessGroup& ranks = ProcessGroup::Get();
    const Batch share = ShardOf(feeds, planned.cut, ranks.rank(), ranks.size());
    ranks.InLockstep(ProcessGroup::Task::kStep, DigestOfStep(feeds), [&] {
      BroadcastIfEdited(*executor);
      executor->Run(*planned.plan, share, results, ranks.rank());
    });
  }

  // All that the ranks must agree on.
  uint64_t DigestOfStep(const Batch& feeds) const {
    uint64_t digest = DigestOf(feeds);
    for (const std::string* text : {&goal.loss, &goal.optimizer->type})
      digest = DigestWith(digest, text->data(), text->size());
    const std::array numbers = {learning_rate.load(), goal.optimizer->clip_norm};
    return DigestWith(digest, numbers.data(), sizeof numbers);
  }

  // The loop compiler relies on LoD depths, which in a program of Fluid's are only hints.
  static void DeclareDepths(ProgramDesc& working, const Batch& feeds) {
    if (!working.IsFluids()) return;
    for (const auto& [name, tensor] : feeds) {
      VarDesc* var = working.blocks[0].FindVar(name);
      if (var != nullptr) var->lod_level = std::max(var->lod_level, tensor.NumLevels());
    }
  }

  // The variables that the caller sees, and so no pass may remove.
  NameSet Visible(const std::string& loss, const Names& feeds) const {
    NameSet visible(feeds.begin(), feeds.end());
    visible.insert({goal.loss, loss});
    visible.insert(goal.fetches.begin(), goal.fetches.end());
    for (const std::string& name : goal.fetches) visible.insert(ForwardName(name).value_or(name));
    return visible;
  }

  // Returns the variables that get a gradient.
  Names Differentiate(ProgramDesc& working, const std::string& loss, const Names& names,
                      const Batch& feeds) const {
    BackwardRequest request = {.loss = loss, .feeds = names};
    for (const std::string& fetch : goal.fetches) {
      const std::string name = ForwardName(fetch).value_or("");
      if (fetch == GradientName(name)) request.wanted.push_back(name);
    }
    if (goal.optimizer) {
      request.parameters = TrainableParameters(working, *goal.optimizer);
      PreferSparseGradients(working, *goal.optimizer, IsDataParallel());
    }
    const Names trained = AppendBackward(working, request);
    if (!goal.optimizer) return request.wanted;
    LODFLOW_CHECK(!trained.empty(),
                  "nothing to train: '{}' depends on no floating parameter that "
                  "is neither frozen nor has stop_gradient",
                  goal.loss);
    // The optimizer's state needs the sizes that a declaration may leave open.
    for (const std::string& name : trained) {
      Dims& dims = working.blocks[0].FindVar(name)->dims;
      if (dims.Product() != kUnknown) continue;
      const Batch values = feeds.contains(name) ? feeds : executor->Get({name});
      LODFLOW_CHECK(values.contains(name), "cannot train '{}': nothing has set it", name);
      if (MayEqual(dims, values.at(name).dims())) dims = values.at(name).dims();
    }
    Batch state = AppendOptimizer(working, trained, *goal.optimizer);
    std::erase_if(state, [&](const auto& entry) { return executor->Has(entry.first); });
    if (!state.empty()) executor->SetDefaults(std::move(state));
    NameSet all(trained.begin(), trained.end());
    all.insert(request.wanted.begin(), request.wanted.end());
    return {all.begin(), all.end()};
  }

  std::shared_ptr<const ProgramDesc> program;
  std::shared_ptr<Executor> executor;
  Goal goal;
  Scope own;  // Holds the learning rate, which is no other function's.
  std::atomic<double> learning_rate = 0;
  std::atomic<bool> warned = false;
  FairSharedMutex mutex;
  std::list<Planned> plans;
};

Function::Function(std::shared_ptr<const ProgramDesc> program, std::shared_ptr<Executor> executor,
                   Goal goal)
    : shared_(std::make_shared<Shared>()) {
  const auto check = [&](const std::string& name, std::string_view use, std::string_view hint) {
    for (int block = 1; block < std::ssize(program->blocks); ++block) {
      LODFLOW_CHECK(program->blocks[0].FindVar(name) || !program->blocks[block].FindVar(name) ||
                        program->blocks[block].FindVar(name)->persistable,
                    "cannot {} '{}': it is local to block {}; declare it in block 0 to keep it",
                    use, name, block);
    }
    const auto declares = [&](const BlockDesc& block) { return block.FindVar(name) != nullptr; };
    LODFLOW_CHECK(std::ranges::any_of(program->blocks, declares),
                  "cannot {} '{}': the program has no such variable{}", use, name,
                  hint.empty() ? Suggestion(name, program->blocks[0]) : std::string(hint));
  };
  if (!goal.loss.empty()) check(goal.loss, "differentiate", "");
  if (goal.optimizer) CheckOptimizer(*goal.optimizer, *program);
  for (const std::string& fetch : goal.fetches) {
    const std::optional<std::string> forward = ForwardName(fetch);
    if (forward && !goal.loss.empty()) {
      check(*forward, "fetch the gradient of", "");
    } else {
      check(fetch, "fetch", forward ? ", and no backward pass was asked for" : "");
    }
  }
  shared_->program = std::move(program);
  shared_->executor = std::move(executor);
  shared_->goal = std::move(goal);
  if (shared_->goal.optimizer) SetLearningRate(shared_->goal.optimizer->learning_rate);
}

const Names& Function::fetches() const { return shared_->goal.fetches; }

void Function::Run(const Batch& feeds, std::vector<LoDTensor>& results) const {
  results.resize(fetches().size());
  if (shared_->IsDataParallel()) return shared_->StepTogether(feeds, results);
  shared_->ElsePlain(shared_->FastestFor(feeds), [&](Shared::Loops loops) {
    shared_->executor->Run(*shared_->PlanFor(feeds, loops).plan, feeds, results);
  });
}

Batch Function::operator()(const Batch& feeds) const {
  std::vector<LoDTensor> results;
  Run(feeds, results);
  Batch named;
  for (size_t i = 0; i < results.size(); ++i) named[fetches()[i]] = std::move(results[i]);
  return named;
}

double Function::learning_rate() const {
  LODFLOW_CHECK(shared_->goal.optimizer, "only a function that trains has a learning rate");
  return shared_->learning_rate;
}

void Function::SetLearningRate(double rate) {
  LODFLOW_CHECK(shared_->goal.optimizer, "only a function that trains has a learning rate");
  const std::lock_guard lock(shared_->mutex);
  shared_->executor->Set(LearningRate(rate), &shared_->own);
  shared_->learning_rate = rate;
}

}  // namespace lodflow
