#include "framework/runtime/isolated_runner.h"

namespace lodflow {

IsolatedRunner::IsolatedRunner(const Executor& executor)
    : executor_(executor), host_(DeviceContextPool::AcquireUnused()) {
  if (!options().place.is_host()) gpu_ = DeviceContextPool::Acquire(options().place);
  host_->threads = options().threads;
  device().AllowOperands(OperandsOf(options()));
  ViewParameters();
}

void IsolatedRunner::Begin() {
  if (executor_.version() != version_) ViewParameters();
  host_->allocator().BeginRun();
  if (gpu_) gpu_->allocator().BeginRun();
}

// The model never writes over a parameter that has a view, so these are immutable.
void IsolatedRunner::ViewParameters() {
  const uint64_t version = executor_.version();
  Batch views = executor_.View(executor_.Kept());
  for (auto& [name, view] : views) {
    if (gpu_) continue;
    const Buffer alias = Buffer::External(
        view.raw_data(), view.bytes(), view.place(), [owner = view.buffer()] {},
        /*immutable=*/true);
    view = {view.lod(), Tensor(view.dtype(), view.dims(), alias)};
  }
  bound_.clear();
  parameters_ = std::move(views);
  version_ = version;
}

IsolatedRunner::Bound& IsolatedRunner::BoundTo(const PreparedProgram& program) {
  if (const auto found = bound_.find(&program); found != bound_.end()) return found->second;
  std::vector<std::pair<int, LoDTensor>> parameters;
  for (const PreparedProgram::Binding& binding : program.bindings) {
    const Plan::Var& var = program.plan.variables[binding.variable];
    const auto value = parameters_.find(var.desc.name);
    LODFLOW_CHECK(value != parameters_.end() || !var.required,
                  "the run needs the parameter '{}', which no file or startup program has set",
                  var.desc.name);
    if (value != parameters_.end()) parameters.emplace_back(binding.variable, value->second);
  }
  Bound& bound = bound_.try_emplace(&program, program.plan).first->second;
  bound.parameters = std::move(parameters);
  return bound;
}

void IsolatedRunner::Run(const PreparedProgram& program, std::span<const LoDTensor> feeds,
                         std::span<LoDTensor> results, RandomStream random) {
  static const Batch kNoNamedFeeds;
  const Plan& plan = program.plan;
  auto& [frame, parameters] = BoundTo(program);
  const StoppableRun stoppable(options().should_stop);
  frame.Begin(options(), options().should_stop, device(), host(), random, kNoNamedFeeds);
  try {
    for (const auto& [variable, value] : parameters) frame[variable].Set(value);
    for (size_t i = 0; i < feeds.size(); ++i) frame.Feed(plan.feeds[i], feeds[i]);
    frame.Run(plan.blocks[0].instructions);
    if (frame.may_fault()) frame.Wait();
    for (size_t i = 0; i < results.size(); ++i) {
      const Variable& value = frame[plan.fetches[i]];
      LODFLOW_CHECK(value.Holds<Tensor>(), "cannot fetch '{}': this run left {} in it",
                    plan.variables[plan.fetches[i]].desc.name, value.TypeName());
      results[i] = value.Get<LoDTensor>();
    }
  } catch (...) {
    frame.End();
    throw;
  }
  if (options().profile) options().profile(frame.times());
  frame.End();
}

void IsolatedRunner::Bring(Tensor& tensor, DeviceContext& context) const {
  if (&HolderOf(tensor) == &context) return;
  if (&context == gpu_.get()) return tensor.MoveTo(context.place(), context);
  tensor.MoveTo(Place::Pinned(), *gpu_);
  gpu_->Wait();
}

}  // namespace lodflow
