#include "framework/runtime/execution.h"

#include <algorithm>
#include <optional>

#include "framework/runtime/executor.h"
#include "framework/runtime/on_this_thread.h"
#include "framework/runtime/stopping.h"

namespace lodflow {
namespace {

const StopCondition& StopConditionOf(const RunOptions& run, const Options& model) {
  return run.should_stop ? run.should_stop : model.should_stop;
}

}  // namespace

OperandType OperandsOf(const Options& model) {
  if (model.precision < OperandType::kTf32) return model.precision;
  if (model.precision == OperandType::kTf32 || model.tf32) return OperandType::kTf32;
  return model.optimize ? OperandType::kBFloat16x3 : OperandType::kFloat32;
}

Execution::Execution(std::shared_ptr<PreparedProgram> program, const RunOptions& options)
    : program_(std::move(program)),
      host_(DeviceContextPool::Acquire(Place::Cpu())),
      draws_(program_->Draws(options)),
      changes_model_(program_->ChangesModel(options)) {
  const Options& model = program_->executor.options();
  if (!model.place.is_host()) gpu_ = DeviceContextPool::Acquire(model.place, options.stream);
  workspace_ = program_->Take();
  results_on_device_ = options.results_on_device.value_or(model.results_on_device);
  waits_ = options.wait || !gpu_ || !options.stream || changes_model_;
  if (options.allocate) {
    allocate_ = std::make_unique<std::function<Buffer(int64_t)>>(options.allocate);
    device().allocator().Delegate(allocate_.get());
  }
  host_->threads = model.threads;
  device().AllowOperands(OperandsOf(model));
  host_->allocator().BeginRun();
  if (gpu_) gpu_->allocator().BeginRun();
}

Execution::~Execution() { End(); }

void Execution::End() {
  if (workspace_ == nullptr) return;
  if (gpu_ && work_is_queued_) {
    try {
      const DeviceGuard guard(*gpu_);
      gpu_->Wait();
    } catch (const Error&) {
      // The run has failed or was dropped, and this is at best a second error.
    }
  }
  frame().End();
  program_->GiveBack(std::move(workspace_));
  device().allocator().Delegate(nullptr);
}

// Whoever lends external memory frees it in the order of the stream.
void Execution::KeepWhileQueued(const Buffer& buffer) {
  if (!waits_ && buffer && !buffer.is_external()) retained_.push_back(buffer);
}

void Execution::Finish(std::span<const LoDTensor> results) {
  const auto is_download = [](const Tensor& result) { return result.place() == Place::Pinned(); };
  if (waits_ || frame().may_fault() || std::ranges::any_of(results, is_download)) {
    frame().Wait();
  } else {
    gpu_->ReleaseWhenDone(retained_);
  }
  work_is_queued_ = false;
}

void Execution::Start(const Batch& feeds, const RunOptions& options, RandomStream random) {
  const Options& model = program_->executor.options();
  const StoppableRun stoppable(StopConditionOf(options, model));
  frame().Begin(model, StopConditionOf(options, model), device(), *host_, random, feeds);
  work_is_queued_ = true;
  BindParameters();
  Feed(feeds);
  for (const auto& [name, tensor] : feeds) KeepWhileQueued(tensor.buffer());
  frame().Run(plan().BeforeSuspend());
  if (plan().suspend_at && plan().program) feeds_ = feeds;
}

void Execution::BindParameters() {
  Names missing;
  for (const auto& [variable, kept, changed] : program_->bindings) {
    const Plan::Var& var = plan().variables[variable];
    if (var.read) frame()[variable] = *kept;
    if (kept->Holds<Tensor>()) KeepWhileQueued(kept->Get<Tensor>().buffer());
    if (var.required && !kept->IsSet()) missing.push_back(Format("'{}'", var.desc.name));
  }
  LODFLOW_CHECK(missing.empty(),
                "the run needs the parameters {}, which no file, startup program or feed has set",
                Join(missing));
}

void Execution::Feed(const Batch& feeds) {
  LODFLOW_CHECK(feeds.size() == plan().feeds.size(), "the program was prepared for other feeds");
  auto variable = plan().feeds.begin();
  for (const auto& [name, tensor] : feeds) {
    Tensor* rows = frame().Feed(*variable++, tensor);
    // The caller may refill its tensor before the backward part runs. Whoever lends external
    // memory, as PyTorch does its weights, has to see to that itself.
    if (rows != nullptr && plan().suspend_at && rows->buffer() == tensor.buffer() &&
        !tensor.buffer().is_external()) {
      DeviceContext& holder = rows->place().is_host() ? *host_ : device();
      rows->MoveTo(holder.place(), holder);
    }
  }
}

// The frame lets go of a value once the last kernel that reads it is queued. That is safe only
// while nothing else can run: an optimizer writes in place what it holds the last reference to.
void Execution::Retain(const Batch& feeds) {
  for (const auto& [variable, kept, changed] : program_->bindings) {
    if (kept->Holds<Tensor>())
      (changed ? retained_until_commit_ : retained_).push_back(kept->Get<Tensor>().buffer());
  }
  for (const auto& [name, tensor] : feeds) retained_.push_back(tensor.buffer());
}

Pullback Execution::Wait(std::vector<LoDTensor>& results) {
  LODFLOW_CHECK(workspace_ != nullptr, "the run has ended already");
  // Whatever happens, this is the end of the run.
  Execution run = std::move(*this);
  return run.program_->executor.Finish(run, results);
}

Pullback Execution::Commit(std::vector<LoDTensor>& results) {
  retained_until_commit_.clear();  // If there are any, the run has the model to itself.

  PooledVector<Variable> outputs;
  Pullback pullback = plan().suspend_at ? Suspend(outputs) : Pullback();
  const std::span<const int> fetched = plan().suspend_at ? plan().ForwardResults() : plan().fetches;
  const auto value = [&](size_t i) -> const Variable& {
    return plan().suspend_at ? outputs[i] : frame()[fetched[i]];
  };

  // All that can fail or allocate comes before the first parameter changes.
  for (const auto& binding : program_->bindings) {
    if (binding.changed) PrepareToKeep(binding);
  }
  frame().PrepareUpdates(workspace_->references);
  results.resize(fetched.size());
  for (size_t i = 0; i < results.size(); ++i)
    PrepareResult(value(i), plan().variables[fetched[i]].desc, results[i]);

  // On the CPU, updates are in place and a child process could use them half done.
  std::optional<ForkGuard> whole;
  if (changes_model_ && !gpu_) whole.emplace();
  frame().RunUpdates();
  for (size_t i = 0; i < results.size(); ++i) CopyResult(value(i), results[i]);
  Finish(results);
  for (const auto& [variable, kept, changed] : program_->bindings) {
    if (!changed) continue;
    std::swap(*kept, frame()[variable]);
    // The operators that update a scalar have seen it in the shape [1].
    const Dims& declared = plan().variables[variable].desc.dims;
    if (declared.is_scalar() && kept->Holds<Tensor>() && kept->Get<Tensor>().numel() == 1)
      kept->GetMutable<Tensor>()->Resize(declared);
  }
  return pullback;
}

// Does the first half of the @suspend's work: takes its inputs, and saves whatever is still live.
Pullback Execution::Suspend(PooledVector<Variable>& outputs) {
  Pullback pullback;
  for (const int v : plan().ForwardResults()) {
    const Variable& output = outputs.emplace_back(frame()[v]);
    LODFLOW_CHECK(output.Holds<Tensor>(), "cannot fetch '{}': this run left {} in it",
                  plan().variables[v].desc.name, output.TypeName());
    pullback.results_.emplace_back(output.Get<LoDTensor>()).DropMemory();
  }
  frame().Close(plan().Suspend());
  for (int v = 0; v < std::ssize(plan().variables); ++v) {
    if (frame()[v].IsSet()) pullback.saved_.emplace_back(v, frame()[v]);
  }
  pullback.program_ = program_;
  pullback.stream_ = device().stream();
  pullback.feeds_ = std::move(feeds_);
  return pullback;
}

void Pullback::Run(std::span<const LoDTensor> cotangents, std::vector<LoDTensor>& gradients,
                   const RunOptions& options) const& {
  Pullback(*this).Run(cotangents, gradients, options);
}

void Pullback::Run(std::span<const LoDTensor> cotangents, std::vector<LoDTensor>& gradients,
                   const RunOptions& options) && {
  LODFLOW_CHECK(program_ != nullptr,
                "the pullback is empty: only a split function that wants a gradient makes one");
  LODFLOW_CHECK(taken_.empty(), "the pullback's tensors were taken; run WithTensors(...) instead");
  LODFLOW_CHECK(cotangents.size() == results_.size(), "{} results cannot have {} cotangents",
                results_.size(), cotangents.size());
  std::vector<LoDTensor> results;  // `cotangents` may be the caller's `gradients`.
  Execution(std::move(program_), options).Resume(*this, cotangents, results, options);
  gradients = std::move(results);
}

std::vector<Tensor> Pullback::TakeTensors() {
  std::vector<Tensor> tensors;
  for (int i = 0; i < std::ssize(saved_); ++i) {
    if (!saved_[i].second.Holds<Tensor>()) continue;
    Tensor& tensor = *saved_[i].second.GetMutable<Tensor>();
    if (!tensor.has_memory() || tensor.place() != program_->executor.options().place) continue;
    tensors.push_back(tensor);
    tensor.DropMemory();
    taken_.push_back(i);
  }
  return tensors;
}

Pullback Pullback::WithTensors(std::vector<Tensor> tensors) const {
  LODFLOW_CHECK(tensors.size() == taken_.size(), "{} tensors were taken from the pullback, not {}",
                taken_.size(), tensors.size());
  Pullback whole = *this;
  for (size_t i = 0; i < tensors.size(); ++i) {
    LoDTensor& saved = *whole.saved_[taken_[i]].second.GetMutable<LoDTensor>();
    LODFLOW_CHECK(tensors[i].dtype() == saved.dtype() && tensors[i].dims() == saved.dims(),
                  "saved tensor {} was {} {}, and cannot be {} {}", i, saved.dtype(), saved.dims(),
                  tensors[i].dtype(), tensors[i].dims());
    saved = {saved.lod(), std::move(tensors[i])};
  }
  whole.taken_.clear();
  return whole;
}

void Execution::Resume(Pullback& pullback, std::span<const LoDTensor> cotangents,
                       std::vector<LoDTensor>& gradients, const RunOptions& options) {
  const Options& model = program_->executor.options();
  const OnThisThread here(*this);
  const StoppableRun stoppable(StopConditionOf(options, model));
  frame().Begin(model, StopConditionOf(options, model), device(), *host_, {}, pullback.feeds_);
  work_is_queued_ = true;
  waits_ |= device().stream() != pullback.stream_;
  for (auto& [variable, value] : pullback.saved_) {
    if (value.Holds<Tensor>()) KeepWhileQueued(value.Get<Tensor>().buffer());
    frame()[variable] = std::move(value);
  }
  for (size_t i = 0; i < cotangents.size(); ++i) {
    const LoDTensor& like = pullback.results_[i];
    const int variable = plan().Cotangents()[i];
    if (!IsFloat(like.dtype()) || !cotangents[i].dims().is_set()) continue;
    LODFLOW_CHECK(cotangents[i].dtype() == like.dtype() &&
                      cotangents[i].dims().AtLeast1D() == like.dims().AtLeast1D(),
                  "'{}' is {}, so its cotangent cannot be {}",
                  plan().variables[plan().ForwardResults()[i]].desc.name, Describe(like),
                  Describe(cotangents[i]));
    cotangents[i].raw_data();
    if (variable < 0) continue;
    KeepWhileQueued(cotangents[i].buffer());
    frame()[variable].Set(LoDTensor(like.lod(), cotangents[i].Reshape(like.dims())));
    frame().Bring(*frame()[variable].GetMutable<Tensor>(), device());
  }
  frame().Run(plan().AfterSuspend());
  for (const int v : plan().fetches) {
    PrepareResult(frame()[v], plan().variables[v].desc, gradients.emplace_back());
    CopyResult(frame()[v], gradients.back());
  }
  Finish(gradients);
}

// What the model keeps is on its device, and is no view of a caller's memory.
void Execution::PrepareToKeep(const PreparedProgram::Binding& binding) {
  Variable& value = frame()[binding.variable];
  frame().MakeDense(value);
  if (!value.Holds<Tensor>()) return;
  Tensor& tensor = *value.GetMutable<Tensor>();
  const Variable& kept = *binding.kept;
  const bool unchanged = kept.Holds<Tensor>() && kept.Get<Tensor>().buffer() == tensor.buffer();
  if (!unchanged && (tensor.place() != device().place() || tensor.buffer().use_count() > 1)) {
    tensor.MoveTo(device().place(), device());
  }
  workspace_->references[binding.variable] = unchanged ? 2 : 1;
}

// Whether nothing but the temporaries that the run fetches refers to a buffer. The first of them
// can then hand it out, and only the others need copies.
bool Execution::IsOnlyFetched(const Buffer& buffer) {
  const std::vector<int>& fetches = plan().fetches;
  int holders = 0;
  for (auto v = fetches.begin(); v != fetches.end(); ++v) {
    const Variable& value = frame()[*v];
    holders += value.Holds<Tensor>() && value.Get<Tensor>().buffer() == buffer &&
               !plan().variables[*v].desc.persistable && std::find(fetches.begin(), v, *v) == v;
  }
  return holders == buffer.use_count();
}

// An update that is still to come may change a parameter, so it is copied only afterwards.
void Execution::PrepareResult(const Variable& value, const VarDesc& desc, LoDTensor& result) {
  if (value.Holds<SelectedRows>()) {
    Variable dense = value;
    frame().MakeDense(dense);
    result = dense.Get<LoDTensor>();
    if (gpu_ && !results_on_device_) result.MoveTo(Place::Pinned(), device());
    return;
  }
  LODFLOW_CHECK(value.Holds<Tensor>(), "cannot fetch '{}': this run left {} in it", desc.name,
                value.TypeName());
  const auto& tensor = value.Get<LoDTensor>();
  const bool stays = tensor.place().is_host() || results_on_device_;
  if (!desc.persistable && stays &&
      (tensor.buffer().use_count() == 1 || IsOnlyFetched(tensor.buffer()))) {
    result = tensor;
    return;
  }
  result = {tensor.lod(), Tensor(tensor.dtype(), tensor.dims())};
  DeviceContext& holder = tensor.place().is_host() ? *host_ : device();
  result.Allocate(stays ? holder.allocator() : DeviceContextPool::AllocatorOf(Place::Pinned()));
}

void Execution::CopyResult(const Variable& value, LoDTensor& result) {
  if (!value.Holds<Tensor>()) return;
  const auto& tensor = value.Get<Tensor>();
  if (result.buffer() == tensor.buffer()) return;
  DeviceContext& holder = tensor.place().is_host() ? *host_ : device();
  holder.Copy(result.Allocate(holder.allocator()), result.place(), tensor.raw_data(),
              tensor.place(), tensor.bytes());
}

}  // namespace lodflow
