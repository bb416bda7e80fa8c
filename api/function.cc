#include "api/function.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "api/distributed/distributed.h"
#include "api/distributed/shards.h"
#include "api/narrow_type.h"
#include "api/specialized_plans.h"
#include "compiler/pipeline.h"
#include "compiler/training/optimizers.h"
#include "framework/analysis/suggestion.h"
#include "framework/origin.h"
#include "platform/cpu/offsets.h"

namespace lodflow {
namespace {

bool IsSameInBoth(const Batch& a, const Batch& b, const std::string& feed) {
  if (&a == &b) return true;
  if (!b.contains(feed) || a.at(feed).dims() != b.at(feed).dims()) return false;
  Tensor first, second;
  first.CopyFrom(a.at(feed), Place::Cpu());
  second.CopyFrom(b.at(feed), Place::Cpu());
  return std::ranges::equal(std::span(first.raw_data(), first.bytes()),
                            std::span(second.raw_data(), second.bytes()));
}

}  // namespace

// A cache of plans. Whoever holds one of them keeps all of this alive.
struct Function::Shared {
  struct Planned {
    FeedSignature feeds;
    LoopForm loops;
    std::shared_ptr<PreparedProgram> plan;
    Names sharded_feeds;
    Totals totals;
  };

  LoopForm FastestFor(const Batch& feeds) const {
    const Options& options = executor->options();
    if (!options.optimize || options.check_nan || program->blocks.size() == 1)
      return LoopForm::kPlain;
    if (goal.loss.empty() && goal.pull_back_to.empty()) return LoopForm::kCompiled;
    // Up to this many steps, a float32 sum loses at most about two of its seven digits.
    constexpr int64_t kShort = 1024;
    for (const auto& [name, tensor] : feeds) {
      for (int level = 0; level < tensor.NumLevels(); ++level) {
        if (simd::LongestStep(tensor.lod()[level]) > kShort)
          return LoopForm::kCompiledForLongSequences;
      }
    }
    return LoopForm::kCompiled;
  }

  // The plain path is the specification, so it has the last word on a failure. A failed run has
  // changed nothing, and can be repeated.
  template <class Attempt>
  auto ElsePlain(LoopForm first, const Attempt& attempt) {
    if (first == LoopForm::kPlain) return attempt(first);
    try {
      return attempt(first);
    } catch (const Error& error) {
      auto result = attempt(LoopForm::kPlain);
      if (!warned.exchange(true)) {
        Warn(Format("a loop runs on the plain path, since its compiled form fails: {}",
                    error.what()));
      }
      return result;
    }
  }

  const Planned& PlanFor(const Batch& feeds, LoopForm loops,
                         Accumulation accumulation = Accumulation::kNone) {
    const std::lock_guard lock(mutex);
    const auto alike = [](const FeedSignature::value_type& known, const Batch::value_type& feed) {
      return known.first == feed.first && known.second == feed.second.NumLevels();
    };
    for (const Planned& planned : plans) {
      if (planned.loops == loops && planned.totals.part == accumulation &&
          std::ranges::equal(planned.feeds, feeds, alike))
        return planned;
    }
    Planned planned =
        ElsePlain(loops, [&](LoopForm form) { return Prepare(feeds, form, accumulation); });
    planned.loops = loops;
    const ForkGuard whole;
    return plans.emplace_back(std::move(planned));
  }

  // For a run that involves no other rank.
  PreparedProgram* LocalPlanFor(const Batch& feeds, LoopForm loops) {
    LODFLOW_CHECK(!IsDataParallel(), "the ranks take a distributed step together, so use Run");
    if (specialized && loops == FastestFor(feeds)) {
      const std::lock_guard lock(mutex);
      if (PreparedProgram* plan = specialized->For(feeds)) return plan;
    }
    return PlanFor(feeds, loops).plan.get();
  }

  // Other formats spell out the arithmetic on shapes and the changes of layout.
  bool GainsFromFixedShapes() const {
    const Options& options = executor->options();
    return options.optimize && !options.check_nan && goal.loss.empty() &&
           goal.pull_back_to.empty() && IsImported(*program);
  }

  Planned Prepare(const Batch& feeds, LoopForm loops, Accumulation accumulation,
                  bool fixed = false) {
    const Options& options = executor->options();
    CompileRequest request = {.goal = goal,
                              .optimize = options.optimize,
                              .fuse = !options.check_nan,
                              .loops = loops,
                              .ranks = IsDataParallel() ? Ranks() : 0,
                              .on_host = options.place.is_host(),
                              .fixed_feeds = fixed ? feeds : Batch(),
                              .narrow_type = NarrowTypeFor(options),
                              .accumulation = accumulation};
    Names names;
    for (const auto& [name, tensor] : feeds)
      request.feeds[names.emplace_back(name)] = tensor.NumLevels();
    for (const VarDesc& var : program->Parameters()) {
      if (!goal.optimizer || var.dims.Product() != kUnknown) continue;
      const Batch values = feeds.contains(var.name) ? feeds : executor->View({var.name});
      if (values.contains(var.name))
        request.parameter_shapes[var.name] = values.at(var.name).dims();
    }

    CompiledProgram compiled = Compile(*program, request);
    if (!compiled.warning.empty() && ProcessGroup::Get().rank() == 0) Warn(compiled.warning);
    Batch& state = compiled.optimizer_state;
    std::erase_if(state, [&](const auto& entry) { return executor->Has(entry.first); });
    if (!state.empty()) executor->SetDefaults(std::move(state));
    return {std::move(request.feeds), loops,
            executor->Prepare(compiled.program, names, compiled.fetches, &own,
                              goal.read_only || !Commits(accumulation)),
            std::move(compiled.sharded_feeds), std::move(compiled.accumulated)};
  }

  // Runs a micro-batch of a step that has `later` more, and returns what the next one is fed.
  Batch RunPart(const Batch& feeds, LoopForm loops, Accumulation part, int later,
                std::vector<LoDTensor>& results) {
    const Planned& planned = PlanFor(feeds, loops, part);
    if (Commits(part)) {
      executor->Run(planned.plan, feeds, results, {}, Rank());
      return {};
    }
    std::vector<LoDTensor> values;
    executor->DryRun(planned.plan, feeds, values, Rank() + later * Ranks());
    Batch totals;
    auto value = values.end() - std::ssize(planned.totals.next);
    for (const auto& [feed, variable] : planned.totals.next) totals[feed] = std::move(*value++);
    return totals;
  }

  bool IsDataParallel() const { return goal.optimizer && executor->options().distributed; }
  int Rank() const { return IsDataParallel() ? ProcessGroup::Get().rank() : 0; }
  int Ranks() const { return IsDataParallel() ? ProcessGroup::Get().size() : 1; }

  std::shared_ptr<const ProgramDesc> program;
  std::shared_ptr<Executor> executor;
  Goal goal;
  Scope own;  // Holds the learning rate, which is no other function's.
  std::atomic<double> learning_rate = 0;
  std::atomic<bool> warned = false;
  FairSharedMutex mutex;
  std::list<Planned> plans;
  std::optional<SpecializedPlans> specialized;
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
    LODFLOW_CHECK(program->FindVar(name), "cannot {} '{}': the program has no such variable{}", use,
                  name, hint.empty() ? Suggestion(name, program->blocks[0]) : std::string(hint));
  };
  if (!goal.loss.empty()) check(goal.loss, "differentiate", "");
  for (const std::string& name : goal.pull_back_to) check(name, "compute the gradient of", "");
  if (goal.optimizer) CheckOptimizer(*goal.optimizer, *program);
  for (const std::string& fetch : goal.fetches) {
    if (goal.optimizer && fetch == kGradientNorm) continue;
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
  if (!shared_->GainsFromFixedShapes()) return;
  shared_->specialized.emplace(shared_->program, [shared = shared_.get()](const Batch& fixed) {
    return shared->Prepare(fixed, shared->FastestFor(fixed), Accumulation::kNone, true).plan;
  });
}

const Names& Function::fetches() const { return shared_->goal.fetches; }

void Function::Run(const Batch& feeds, std::vector<LoDTensor>& results,
                   const RunOptions& options) const {
  if (!shared_->IsDataParallel()) {
    RunAlone(feeds, results, options);
    return;
  }
  const Shared::Planned& planned = shared_->PlanFor(feeds, shared_->FastestFor(feeds));
  const Batch shard = ShardOf(feeds, planned.sharded_feeds, shared_->Rank(), shared_->Ranks());
  StepInLockstep(*shared_->executor, shared_->goal, shared_->learning_rate, {&feeds, 1}, [&] {
    shared_->executor->Run(planned.plan, shard, results, options, shared_->Rank());
  });
}

void Function::Accumulate(std::span<const Batch> batches, std::vector<LoDTensor>& results) const {
  using enum Accumulation;
  Shared& s = *shared_;
  LODFLOW_CHECK(s.goal.optimizer, "only a function that trains accumulates gradients");
  LODFLOW_CHECK(!batches.empty(), "a step needs at least one batch");
  if (batches.size() == 1) return Run(batches[0], results);
  std::vector<Batch> shards;
  bool has_several_sums = false;
  for (size_t i = 0; i < batches.size(); ++i) {
    const Shared::Planned& planned = s.PlanFor(batches[i], s.FastestFor(batches[i]), kSums);
    has_several_sums |= planned.totals.differentiable.size() > 1;
    for (const std::string& name : planned.totals.constants) {
      LODFLOW_CHECK(
          IsSameInBoth(batches[i], batches.back(), name),
          "cannot accumulate: '{}' differs between batches {} and {}, but the loss reads it "
          "outside a sum or mean over an open number of rows",
          name, i, batches.size() - 1);
    }
    if (s.IsDataParallel())
      shards.push_back(ShardOf(batches[i], planned.sharded_feeds, s.Rank(), s.Ranks()));
  }

  const auto run_each = [&](Accumulation earlier, Accumulation last, Batch totals) {
    for (size_t i = 0; i < batches.size(); ++i) {
      const auto later = static_cast<int>(batches.size() - 1 - i);
      Batch feeds = s.IsDataParallel() ? shards[i] : batches[i];
      feeds.merge(totals);
      const auto attempt = [&](LoopForm loops) {
        return s.RunPart(feeds, loops, later > 0 ? earlier : last, later, results);
      };
      // A rank cannot repeat a run alone.
      const LoopForm fastest = s.FastestFor(batches[i]);
      totals = s.IsDataParallel()
                   ? attempt(fastest)
                   : Within(Format("batch {}", i), [&] { return s.ElsePlain(fastest, attempt); });
    }
    return totals;
  };
  const auto step = [&] {
    run_each(kEarlier, kLast, has_several_sums ? run_each(kSums, kCotangents, {}) : Batch());
  };
  s.IsDataParallel() ? StepInLockstep(*s.executor, s.goal, s.learning_rate, batches, step) : step();
}

Pullback Function::Forward(const Batch& feeds, std::vector<LoDTensor>& results,
                           const RunOptions& options) const {
  LODFLOW_CHECK(
      shared_->goal.loss.empty(),
      "this function has a loss and its own backward pass; Forward is for one from Split");
  return RunAlone(feeds, results, options);
}

Pullback Function::RunAlone(const Batch& feeds, std::vector<LoDTensor>& results,
                            const RunOptions& options) const {
  return shared_->ElsePlain(shared_->FastestFor(feeds), [&](LoopForm loops) {
    return shared_->executor->Run({shared_, shared_->LocalPlanFor(feeds, loops)}, feeds, results,
                                  options);
  });
}

Execution Function::Start(const Batch& feeds, const RunOptions& options) const {
  return shared_->ElsePlain(shared_->FastestFor(feeds), [&](LoopForm loops) {
    return shared_->executor->Start({shared_, shared_->LocalPlanFor(feeds, loops)}, feeds, options);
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
