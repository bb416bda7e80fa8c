#include "framework/runtime/executor.h"

#include <algorithm>
#include <mutex>

#include "framework/analysis/inference.h"
#include "framework/runtime/frame.h"
#include "framework/runtime/stopping.h"
#include "platform/cpu/subnormals.h"
#include "platform/cpu/threads.h"
#include "platform/device_context_pool.h"

namespace lodflow {

class PreparedProgram {
 public:
  /// A persistable variable of the plan, and where the model keeps it.
  struct Binding {
    int variable;
    Variable* kept;
    bool changed;
  };

  /// What a run needs for itself.
  struct Workspace {
    explicit Workspace(const Plan& plan) : frame(plan), references(plan.variables.size()) {}

    Frame frame;
    std::vector<int> references;
    std::unique_ptr<Workspace> next;
  };

  explicit PreparedProgram(Plan plan) : plan(std::move(plan)) {}

  std::unique_ptr<Workspace> Take() {
    const std::lock_guard lock(mutex_);
    if (idle_ == nullptr) return std::make_unique<Workspace>(plan);
    return std::exchange(idle_, std::move(idle_->next));
  }

  void GiveBack(std::unique_ptr<Workspace> workspace) {
    const std::lock_guard lock(mutex_);
    workspace->next = std::move(idle_);
    idle_ = std::move(workspace);
  }

  const Plan plan;
  std::vector<Binding> bindings;
  bool exclusive = false;

 private:
  Mutex mutex_;
  std::unique_ptr<Workspace> idle_;
};

namespace {

constexpr int kMaxThreads = 1024;

// One run, from feed to commit.
class Transaction {
 public:
  Transaction(PreparedProgram& program, const Options& options, RandomStream random,
              const Batch& feeds)
      : program_(program),
        feeds_(feeds),
        plan_(program.plan),
        host_(DeviceContextPool::Acquire(Place::Cpu())),
        gpu_(options.place.is_host() ? nullptr : DeviceContextPool::Acquire(options.place)),
        device_(gpu_ ? *gpu_ : *host_),
        workspace_(program.Take()),
        frame_(workspace_->frame),
        results_on_device_(options.results_on_device) {
    host_->threads = options.threads;
    device_.AllowTf32(options.tf32);
    frame_.Begin(options, device_, *host_, random, feeds);
  }

  ~Transaction() {
    frame_.End();
    program_.GiveBack(std::move(workspace_));
  }

  void Run(std::span<LoDTensor> results) {
    const DeviceContextPool::Running running(device_);
    const DeviceGuard guard(device_);
    const FlushSubnormals flush;
    device_.allocator().BeginRun();
    if (gpu_) host_->allocator().BeginRun();
    BindParameters();
    Feed();
    frame_.RunBlock(0);

    // All that can fail or allocate comes before the first parameter changes.
    for (const auto& binding : program_.bindings) {
      if (binding.changed) PrepareToKeep(binding);
    }
    frame_.PrepareUpdates(workspace_->references);
    for (size_t i = 0; i < results.size(); ++i) PrepareResult(plan_.fetches[i], results[i]);

    // On the CPU, updates are in place and a child process could use them half done.
    std::optional<ForkGuard> whole;
    if (program_.exclusive && !gpu_) whole.emplace();
    frame_.RunUpdates();
    for (size_t i = 0; i < results.size(); ++i) CopyResult(plan_.fetches[i], results[i]);
    frame_.Wait();
    for (const auto& [variable, kept, changed] : program_.bindings) {
      if (changed) std::swap(*kept, frame_[variable]);
    }
  }

  std::span<const OperatorTime> times() const { return frame_.times(); }

 private:
  void BindParameters() {
    Names missing;
    for (const auto& [variable, kept, changed] : program_.bindings) {
      const Plan::Var& var = plan_.variables[variable];
      if (var.read) frame_[variable] = *kept;
      if (var.required && !kept->IsSet()) missing.push_back(Format("'{}'", var.desc.name));
    }
    LODFLOW_CHECK(missing.empty(),
                  "the run needs the parameters {}, which no file, startup program or feed has set",
                  Join(missing));
  }

  void Feed() {
    LODFLOW_CHECK(feeds_.size() == plan_.feeds.size(), "the program was prepared for other feeds");
    auto variable = plan_.feeds.begin();
    for (const auto& [name, tensor] : feeds_) {
      const Plan::Var& var = plan_.variables[*variable];
      try {
        CheckAgainstDeclaration(tensor, var.desc, plan_.any_lod);
      } catch (const Error& error) {
        Fail("feed '{}'{}: {}", name, FirstReader(*variable), error.what());
      }
      Variable& fed = frame_[*variable++];
      if (!var.read && !var.desc.persistable) continue;
      fed.Set(tensor);
      // A lone integer is most likely a count or an index, which control flow wants on the host.
      const bool for_control = !var.is_data || (tensor.numel() == 1 && !IsFloat(tensor.dtype()));
      if (!for_control || !gpu_) frame_.Bring(*fed.GetMutable<Tensor>(), device_);
    }
  }

  std::string FirstReader(int variable) const {
    for (const Instruction& instruction : plan_.blocks[0].instructions) {
      const auto found = std::ranges::find(instruction.arguments, variable);
      if (found == instruction.arguments.end()) continue;
      const int argument = static_cast<int>(found - instruction.arguments.begin());
      return Format(", input {} of {}", instruction.op->SlotOf(argument).name,
                    instruction.desc.Where());
    }
    return "";
  }

  // What the model keeps is on its device, and is no view of a caller's memory.
  void PrepareToKeep(const PreparedProgram::Binding& binding) {
    Variable& value = frame_[binding.variable];
    frame_.MakeDense(value);
    if (!value.Holds<Tensor>()) return;
    Tensor& tensor = *value.GetMutable<Tensor>();
    const Variable& kept = *binding.kept;
    const bool unchanged = kept.Holds<Tensor>() && kept.Get<Tensor>().buffer() == tensor.buffer();
    if (!unchanged && (tensor.place() != device_.place() || tensor.buffer().use_count() > 1)) {
      tensor.MoveTo(device_.place(), device_);
    }
    workspace_->references[binding.variable] = unchanged ? 2 : 1;
  }

  // An update that is still to come may change a parameter, so it is copied only afterwards.
  void PrepareResult(int variable, LoDTensor& result) {
    const VarDesc& desc = plan_.variables[variable].desc;
    if (frame_[variable].Holds<SelectedRows>()) {
      Variable dense = frame_[variable];
      frame_.MakeDense(dense);
      result = dense.Get<LoDTensor>();
      if (gpu_ && !results_on_device_) result.MoveTo(Place::Pinned(), device_);
      return;
    }
    LODFLOW_CHECK(frame_[variable].Holds<Tensor>(), "cannot fetch '{}': this run left {} in it",
                  desc.name, frame_[variable].TypeName());
    const auto& value = frame_[variable].Get<LoDTensor>();
    const bool stays = value.place().is_host() || results_on_device_;
    if (!desc.persistable && stays && value.buffer().use_count() == 1) {
      result = value;
      return;
    }
    result = {value.lod(), Tensor(value.dtype(), value.dims())};
    DeviceContext& holder = value.place().is_host() ? *host_ : device_;
    result.Allocate(stays ? holder.allocator() : DeviceContextPool::AllocatorOf(Place::Pinned()));
  }

  void CopyResult(int variable, LoDTensor& result) {
    if (!frame_[variable].Holds<Tensor>()) return;
    const auto& value = frame_[variable].Get<Tensor>();
    if (result.buffer() == value.buffer()) return;
    DeviceContext& device = value.place().is_host() ? *host_ : device_;
    device.Copy(result.Allocate(device.allocator()), result.place(), value.raw_data(),
                value.place(), value.bytes());
  }

  PreparedProgram& program_;
  const Batch& feeds_;
  const Plan& plan_;
  DeviceContextPool::Lease host_;
  DeviceContextPool::Lease gpu_;
  DeviceContext& device_;
  std::unique_ptr<PreparedProgram::Workspace> workspace_;
  Frame& frame_;
  bool results_on_device_;
};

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
      MakePlan(program, {feeds, fetches, !options_.place.is_host(), options_.optimize, in_place}));
  const Plan& plan = prepared->plan;
  prepared->exclusive = plan.random;
  const std::lock_guard lock(scope_mutex_);
  for (int v = 0; v < std::ssize(plan.variables); ++v) {
    const Plan::Var& var = plan.variables[v];
    const bool changed = !read_only && (var.written || std::ranges::count(plan.feeds, v) != 0);
    if (!var.desc.persistable || !(var.read || changed)) continue;
    Scope& scope = own != nullptr && own->FindVar(var.desc.name) != nullptr ? *own : scope_;
    prepared->bindings.push_back({v, &scope.Var(var.desc.name), changed});
    prepared->exclusive |= changed;
  }
  return prepared;
}

void Executor::Run(PreparedProgram& program, const Batch& feeds, std::span<LoDTensor> results,
                   int rank) {
  LODFLOW_CHECK(results.size() == program.plan.fetches.size(), "there must be room for {} results",
                program.plan.fetches.size());
  const Turn turn(*this, program.exclusive ? Turn::kChange : Turn::kRead);
  // Earlier results go first, so that this run can use their memory.
  std::ranges::fill(results, LoDTensor());
  RandomStream random = RandomStream{seed_}.Fork(random_runs_);
  if (rank > 0) random = random.Fork(-static_cast<uint64_t>(rank));  // No run has so many draws.
  const StoppableRun stoppable(options_);
  Transaction transaction(program, options_, random, feeds);
  transaction.Run(results);
  if (program.plan.random) ++random_runs_;
  if (options_.profile) options_.profile(transaction.times());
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
  if (own == nullptr) edited_ = true;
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
