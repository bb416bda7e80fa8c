#include "platform/distributed/process_group.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>

#include "platform/cpu/cores.h"
#include "platform/device_context_pool.h"
#include "platform/error.h"
#include "platform/support/library.h"
#include "platform/support/nvidia_libraries.h"

namespace lodflow {
namespace {

Launch (*join_mpi)() = nullptr;
std::unique_ptr<Collectives> (*connect_nccl)(const Launch&, DeviceContext&) = nullptr;

class Alone final : public Collectives {
  void Sum(DeviceContext& /*device*/, DataType /*type*/, void* /*data*/,
           int64_t /*count*/) override {}
  void StartSum(DeviceContext& /*device*/, DataType /*type*/, Buffer /*data*/,
                int64_t /*count*/) override {}
  void FinishSums(DeviceContext& /*device*/) override {}
  void Broadcast(DeviceContext& /*device*/, void* /*data*/, int64_t /*bytes*/,
                 int /*root*/) override {}
  void Gather(DeviceContext& /*device*/, std::byte* /*all*/,
              std::span<const int64_t> /*offsets*/) override {}
};

DeviceContext& Host() { return DeviceContextPool::Get(Place::Cpu()); }

// Rank r has the numbers from `starts[r]` to `starts[r + 1]`.
ProcessGroup::Numbers Gathered(const Launch& launch, std::span<const int64_t> mine,
                               ProcessGroup::Numbers starts) {
  ProcessGroup::Numbers all(starts.back());
  std::ranges::copy(mine, all.begin() + starts[launch.rank]);
  for (int64_t& start : starts) start *= sizeof(int64_t);
  launch.host->Gather(Host(), reinterpret_cast<std::byte*>(all.data()), starts);
  return all;
}

std::string_view Doing(int64_t task) {
  static constexpr std::array kTasks = {"takes a training step", "saves", "reads a batch",
                                        "has reached its end"};
  return kTasks.at(task);
}

// Open MPI takes a process that another launcher has started for a job of its own.
void CheckStartedAlone() {
  for (const char* variable :
       {"SLURM_STEP_NUM_TASKS", "PMI_SIZE", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE"}) {
    const char* size = std::getenv(variable);
    LODFLOW_CHECK(size == nullptr || std::strtol(size, nullptr, 10) <= 1,
                  "{} is {}, but MPI sees this process alone, so each would train by itself; start "
                  "them with Open MPI's `mpirun`, or with `srun --mpi=pmix`",
                  variable, size);
  }
}

}  // namespace

bool SetMpiBackend(Launch (*join)()) {
  join_mpi = join;
  return true;
}

bool SetNcclBackend(std::unique_ptr<Collectives> (*connect)(const Launch&, DeviceContext&)) {
  connect_nccl = connect;
  return true;
}

ProcessGroup::ProcessGroup() { launch_.host = std::make_unique<Alone>(); }

ProcessGroup& ProcessGroup::Get() {
  static auto* const ranks = new ProcessGroup;  // Never destroyed, since Leave runs at exit.
  return *ranks;
}

ProcessGroup& ProcessGroup::Join() {
  [[maybe_unused]] static const int joined = [] {
    Within("MPI is not available (`make` builds its library when Open MPI is installed)",
           [] { LoadLibrary("liblodflow_mpi.so"); });
    Get().launch_ = join_mpi();
    Get().threads_ = Get().DivideCores();
    static const pid_t process = getpid();  // A forked child is no rank.
    return on_exit(
        [](int status, void* /*unused*/) {
          if (getpid() == process) Get().Leave(status);
        },
        nullptr);
  }();
  if (Get().size() == 1) CheckStartedAlone();
  return Get();
}

int ProcessGroup::DivideCores() {
  const std::vector<int64_t> mine = UsableCores();
  const PooledVector<Numbers> machines = Exchange(std::array<int64_t, 1>{launch_.first_local});
  const PooledVector<Numbers> cores = Exchange(mine);
  std::map<int64_t, int> users;
  for (int r = 0; r < size(); ++r) {
    if (machines[r][0] != launch_.first_local) continue;
    for (const int64_t core : cores[r]) ++users[core];
  }
  double part = 0;
  for (const int64_t core : mine) part += 1.0 / users[core];
  return ThreadsFor(part, launch_.local_size);
}

void ProcessGroup::Leave(int status) {
  std::fflush(nullptr);
  if (status != 0) return size() > 1 ? launch_.abort(status) : launch_.finish();
  try {
    InLockstep(Task::kExit, 0, launch_.finish);
  } catch (const Error& error) {
    Warn(error.what());
    launch_.abort(1);
  }
}

Collectives& ProcessGroup::On(DeviceContext& device) {
  const bool alone = launch_.finish == nullptr;
  if (alone || device.place().is_host()) return *launch_.host;
  if (gpu_ == nullptr) {
    LoadNcclBackend();
    gpu_ = connect_nccl(launch_, device);
    gpu_place_ = device.place();
  }
  LODFLOW_CHECK(device.place() == gpu_place_, "a rank has one GPU: this one has {}, not {}",
                gpu_place_, device.place());
  return *gpu_;
}

PooledVector<ProcessGroup::Numbers> ProcessGroup::Exchange(std::span<const int64_t> mine) {
  Numbers starts(size() + 1);
  std::iota(starts.begin(), starts.end(), 0);
  const Numbers counts = Gathered(launch_, std::array{std::ssize(mine)}, starts);
  std::partial_sum(counts.begin(), counts.end(), starts.begin() + 1);
  const Numbers all = Gathered(launch_, mine, starts);
  PooledVector<Numbers> each;
  for (int r = 0; r < size(); ++r)
    each.emplace_back(all.begin() + starts[r], all.begin() + starts[r + 1]);
  return each;
}

std::string ProcessGroup::Broadcast(std::string text) {
  text.resize(Exchange(std::array{std::ssize(text)})[0][0]);
  launch_.host->Broadcast(Host(), text.data(), std::ssize(text), 0);
  return text;
}

void ProcessGroup::Meet(Task task, uint64_t digest) {
  const auto all = Exchange(std::array{static_cast<int64_t>(task), static_cast<int64_t>(digest)});
  for (int r = 1; r < size(); ++r) {
    LODFLOW_CHECK(all[r][0] == all[0][0],
                  "rank 0 {}, but rank {} {}; every rank must make the same calls",
                  Doing(all[0][0]), r, Doing(all[r][0]));
    LODFLOW_CHECK(all[r][1] == all[0][1],
                  "rank {} has another batch, loss, optimizer or learning rate than rank 0; give "
                  "every rank the whole batch, of which it takes its own share",
                  r);
  }
}

void ProcessGroup::InLockstep(Task task, uint64_t digest, const std::function<void()>& work) {
  static thread_local bool busy = false;
  LODFLOW_CHECK(!busy, "a signal handler cannot step or save while the ranks take a step together");
  const std::unique_ptr<bool, void (*)(bool*)> turn(&(busy = true),
                                                    [](bool* flag) { *flag = false; });
  const std::lock_guard lock(mutex_);
  LODFLOW_CHECK(failure_.empty(), "the ranks cannot go on after this: {}", failure_);
  if (size() == 1) return work();
  try {
    Within(Format("rank {}", rank()), [&] {
      Meet(task, digest);
      work();
    });
  } catch (const std::exception& error) {
    failure_ = error.what();
    throw;
  }
}

void ProcessGroup::OnFirst(Task task, const std::function<void()>& work) {
  InLockstep(task, 0, [&] {
    if (rank() == 0) work();
    Meet(task, 0);
  });
}

}  // namespace lodflow
