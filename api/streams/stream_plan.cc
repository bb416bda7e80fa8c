#include "api/streams/stream_plan.h"

#include "api/narrow_type.h"
#include "framework/analysis/blocks.h"
#include "framework/origin.h"

namespace lodflow {

StreamPlan::StreamPlan(const ProgramDesc& program, Executor& executor, Names feeds,
                       CompileRequest request)
    : program_(program),
      executor_(executor),
      feeds_(std::move(feeds)),
      request_(std::move(request)),
      has_compiled_loops_(executor.options().optimize &&
                          std::ranges::count(program.blocks[0].ops, "while", &OpDesc::type) > 0),
      plan_(Prepare(LoopForm::kCompiled, &batching_)) {}

std::shared_ptr<PreparedProgram> StreamPlan::Prepare(LoopForm loops, Batching* batching) const {
  const LocalHostAllocator shared_memory(nullptr);
  const FlushSubnormals as_in_a_function(false);
  const Options& options = executor_.options();
  CompileRequest request = request_;
  request.goal.read_only = true;
  request.optimize = options.optimize;
  request.fuse = !options.check_nan;
  request.loops = loops;
  request.on_host = options.place.is_host();
  request.narrow_type = NarrowTypeFor(options);
  for (const std::string& name : feeds_)
    request.feeds[name] = program_.blocks[0].FindVar(name)->lod_level;
  CompiledProgram compiled = Compile(program_, request);
  if (batching != nullptr) *batching = std::move(compiled.batching);
  return executor_.Prepare(compiled.program, feeds_, compiled.fetches, nullptr, /*read_only=*/true);
}

PooledVector<LoDTensor> StreamPlan::Run(IsolatedRunner& runner, std::span<const LoDTensor> feeds) {
  PooledVector<LoDTensor> results(request_.goal.fetches.size());
  const RandomStream random =
      plan_->plan.random ? RandomStream{runner.options().seed}.Fork(runs_++) : RandomStream();
  try {
    runner.Run(*plan_, feeds, results, random);
  } catch (const Error& error) {
    if (!has_compiled_loops_) throw;
    RunPlain(runner, feeds, results, random);
    if (!warned_.exchange(true))
      Warn(
          Format("a loop runs on the plain path, since its compiled form fails: {}", error.what()));
  }
  return results;
}

void StreamPlan::RunPlain(IsolatedRunner& runner, std::span<const LoDTensor> feeds,
                          std::span<LoDTensor> results, RandomStream random) {
  if (const std::lock_guard lock(mutex_); plain_ == nullptr) plain_ = Prepare(LoopForm::kPlain);
  runner.Run(*plain_, feeds, results, random);
}

}  // namespace lodflow
