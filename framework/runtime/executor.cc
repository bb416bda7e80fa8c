#include "framework/runtime/executor.h"

#include <algorithm>
#include <bit>
#include <mutex>

#include "framework/runtime/on_this_thread.h"
#include "platform/cpu/threads.h"
#include "platform/device_context_pool.h"

namespace lodflow {

namespace {

constexpr int kMaxThreads = 1024;

// Making a variable may fail, and setting it cannot.
void MoveInto(Scope& scope, Batch& values) {
  for (const auto& [name, tensor] : values) scope.Var(name);
  for (auto& [name, tensor] : values) scope.Var(name).Set(std::move(tensor));
}

}  // namespace

// Holds the model, for one use. A signal handler or `should_stop` takes its turns inside that of a
// run, which has changed nothing yet, and works on views of the values that it started with.
class Executor::Turn {
 public:
  enum Use : uint8_t { kRead, kChangeOwn, kChange };

  Turn(const Executor& executor, Use use) : mutex_(executor.mutex_), exclusive_(use != kRead) {
    const Turn* holder = innermost;
    while (holder != nullptr && (&holder->mutex_ != &mutex_ || !holder->locks_))
      holder = holder->outer_;
    // The run's commit would undo the change.
    LODFLOW_CHECK(
        holder == nullptr || !holder->exclusive_ || use != kChange,
        "a signal handler or should_stop cannot change a model that is in the middle of a "
        "training step");
    upgrades_ = holder != nullptr && !holder->exclusive_ && exclusive_;
    locks_ = holder == nullptr || upgrades_;
    if (upgrades_) mutex_.unlock_shared();
    if (locks_) exclusive_ ? mutex_.lock() : mutex_.lock_shared();
    innermost = this;
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    innermost = outer_;
    if (locks_) exclusive_ ? mutex_.unlock() : mutex_.unlock_shared();
    if (upgrades_) mutex_.lock_shared();
  }

 private:
  static inline thread_local const Turn* innermost = nullptr;

  FairSharedMutex& mutex_;
  const Turn* outer_ = innermost;
  bool exclusive_;
  bool locks_;
  bool upgrades_;
};

Executor::Executor(const Options& options)
    : options_(options), cached_{options.place}, seed_(options.seed) {
  LODFLOW_CHECK(options.threads >= 0 && options.threads <= kMaxThreads,
                "threads is {}; it must be from 1 to {}, or 0 for one on each core",
                options.threads, kMaxThreads);
  if (options_.threads == 0) options_.threads = DefaultThreads();
  if (options_.place.is_host()) options_.place = Place::Cpu();
  DeviceContextPool::Acquire(options_.place);  // Loads the CUDA kernels, or says why it cannot.
}

Executor::CachedMemory::~CachedMemory() { DeviceContextPool::Trim(place); }

std::shared_ptr<PreparedProgram> Executor::Prepare(const ProgramDesc& program, const Names& feeds,
                                                   const Names& fetches, Scope* own,
                                                   bool read_only) {
  // A NaN that an optimizer writes in place would be found too late.
  const bool in_place = !options_.check_nan && !read_only;
  auto prepared = std::make_shared<PreparedProgram>(
      *this,
      MakePlan(program, {feeds, fetches, !options_.place.is_host(), options_.optimize, in_place}));
  const Plan& plan = prepared->plan;
  const std::lock_guard lock(scope_mutex_);
  for (int v = 0; v < std::ssize(plan.variables); ++v) {
    const Plan::Var& var = plan.variables[v];
    const bool changed = !read_only && (var.written || std::ranges::count(plan.feeds, v) != 0);
    if (!var.desc.persistable || !(var.read || changed)) continue;
    Scope& scope = own != nullptr && own->FindVar(var.desc.name) != nullptr ? *own : scope_;
    prepared->bindings.push_back({v, &scope.Var(var.desc.name), changed});
    prepared->writes |= changed;
  }
  return prepared;
}

Pullback Executor::Run(std::shared_ptr<PreparedProgram> program, const Batch& feeds,
                       std::vector<LoDTensor>& results, const RunOptions& options, int rank) {
  const Turn turn(*this, program->ChangesModel(options) ? Turn::kChange : Turn::kRead);
  // Earlier results go first, so that this run can use their memory.
  std::ranges::fill(results, LoDTensor());
  Execution run(std::move(program), options);
  const Execution::OnThisThread here(run);
  run.Start(feeds, options, RandomFor(options, rank));
  return Commit(run, results);
}

void Executor::DryRun(std::shared_ptr<PreparedProgram> program, const Batch& feeds,
                      std::vector<LoDTensor>& results, int rank) {
  const Turn turn(*this, Turn::kRead);
  const RunOptions options = {.results_on_device = true};
  Execution run(std::move(program), options);
  run.draws_ = run.changes_model_ = false;
  const Execution::OnThisThread here(run);
  run.Start(feeds, options, RandomFor(options, rank));
  Commit(run, results);
}

Execution Executor::Start(std::shared_ptr<PreparedProgram> program, const Batch& feeds,
                          const RunOptions& options) {
  constexpr uintptr_t kStreamPerThread = 2;  // As in CUDA's driver_types.h.
  LODFLOW_CHECK(std::bit_cast<uintptr_t>(options.stream.value_or(nullptr)) != kStreamPerThread,
                "a held run may end on any thread, so it cannot use cudaStreamPerThread");
  const Turn turn(*this, Turn::kRead);
  Execution run(std::move(program), options);
  run.version_ = version_;
  run.waits_ = true;
  run.Retain(feeds);
  const Execution::OnThisThread here(run);
  run.Start(feeds, options, RandomFor(options, 0));
  return run;
}

// A held run takes part in optimistic concurrency control: it has held no lock since it started,
// and commits only if the model is still the one that it read.
Pullback Executor::Finish(Execution& run, std::vector<LoDTensor>& results) {
  const Execution::OnThisThread here(run);
  if (!run.changes_model_) return Commit(run, results);
  const Turn turn(*this, Turn::kChange);
  LODFLOW_CHECK(run.version_ == version_,
                "the model has changed since this run started, so the run cannot change it too");
  return Commit(run, results);
}

Pullback Executor::Commit(Execution& run, std::vector<LoDTensor>& results) {
  Pullback pullback = run.Commit(results);
  if (run.draws_) ++random_runs_;
  if (run.changes_model_) ++version_;
  if (options_.profile) options_.profile(run.frame().times());
  return pullback;
}

RandomStream Executor::RandomFor(const RunOptions& options, int rank) const {
  const RandomStream random =
      options.seed ? RandomStream{*options.seed}.Fork(0) : RandomStream{seed_}.Fork(random_runs_);
  // No run has so many draws that they could meet these.
  return rank == 0 ? random : random.Fork(-static_cast<uint64_t>(rank));
}

Batch Executor::Get(const Names& names) const {
  Batch values = View(names);
  for (auto& [name, tensor] : values) tensor.CopyFrom(tensor, Place::Cpu());
  return values;
}

Batch Executor::View(const Names& names) const {
  const Turn turn(*this, Turn::kRead);
  return Views(names);
}

bool Executor::Has(const std::string& name) const {
  const Turn turn(*this, Turn::kRead);
  const std::lock_guard lock(scope_mutex_);
  const Variable* variable = scope_.FindVar(name);
  return variable != nullptr && variable->IsSet();
}

void Executor::Set(Batch values, Scope* own) {
  Upload(values);
  const Turn turn(*this, own != nullptr ? Turn::kChangeOwn : Turn::kChange);
  const std::lock_guard lock(scope_mutex_);
  MoveInto(own != nullptr ? *own : scope_, values);
  if (own != nullptr) return;
  edited_ = true;
  ++version_;
}

void Executor::SetDefaults(Batch values) {
  Upload(values);
  const Turn turn(*this, Turn::kChange);
  for (const std::string& name : KeptNames()) values.erase(name);
  const std::lock_guard lock(scope_mutex_);
  MoveInto(scope_, values);
  edited_ = true;
}

ModelState Executor::Snapshot() const {
  const Turn turn(*this, Turn::kRead);
  const Names names = KeptNames();
  ModelState state = {Views(names), seed_, random_runs_};
  for (const std::string& name : names) {
    LODFLOW_CHECK(state.tensors.contains(name),
                  "the persistable '{}' is no tensor, and only tensors can be stored", name);
  }
  return state;
}

void Executor::Restore(ModelState state) {
  Upload(state.tensors);
  const Turn turn(*this, Turn::kChange);
  const std::lock_guard lock(scope_mutex_);
  MoveInto(scope_, state.tensors);
  edited_ = true;
  ++version_;
  seed_ = state.seed;
  random_runs_ = state.random_runs;
}

Names Executor::Kept() const {
  const Turn turn(*this, Turn::kRead);
  return KeptNames();
}

Names Executor::KeptNames() const {
  const std::lock_guard lock(scope_mutex_);
  Names names = scope_.LocalNames();
  std::erase_if(names, [&](const std::string& name) { return !scope_.FindVar(name)->IsSet(); });
  return names;
}

// An optimizer writes in place only what nothing else refers to, so a view keeps its values.
Batch Executor::Views(const Names& names) const {
  const std::lock_guard lock(scope_mutex_);
  Batch views;
  for (const std::string& name : names) {
    const Variable* variable = scope_.FindVar(name);
    if (variable != nullptr && variable->Holds<Tensor>()) views[name] = variable->Get<LoDTensor>();
  }
  return views;
}

// Each source is let go as soon as it is copied, and with it the pinned memory of its upload.
void Executor::Upload(Batch& values) const {
  const DeviceContextPool::Lease device = DeviceContextPool::Acquire(options_.place);
  const DeviceGuard guard(*device);
  for (auto& [name, tensor] : values) {
    if (!tensor.place().is_host()) tensor.CopyFrom(tensor, Place::Cpu());
    tensor.MoveTo(options_.place, *device);
    device->Wait();
  }
}

}  // namespace lodflow
