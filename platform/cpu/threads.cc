// An OpenMP region ends only when every thread of its team has had a turn on a core. With the many
// short regions of a loop, that makes a run over ten times slower on a busy machine. Here a worker
// only helps: the caller does every part that no worker has claimed.
//
// Any number of callers may have a job open. Each offers its parts straight to the workers that are
// idle, and puts the rest on a shared backlog, which a worker looks at whenever it has nothing to
// do. The parts themselves depend only on the job, so the results do not depend on who runs them.
#include "platform/cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

#include "platform/cpu/cores.h"
#include "platform/cpu/openmp.h"
#include "platform/cpu/subnormals.h"
#include "platform/support/fork.h"

namespace lodflow {
namespace {

// Polls for some hundreds of microseconds, the later ones only while nothing else wants the core.
template <class Ready>
bool Poll(const Ready& ready) {
  constexpr int kSpins = 1000;
  constexpr int kYields = 1000;
  for (int i = 0; i < kSpins + kYields; ++i) {
    if (ready()) return true;
    if (i >= kSpins) std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  return false;
}

// One call of ParallelFor. It lives on its caller's stack, until all its parts have ended.
struct Job {
  // A part that needs memory may find none. The caller hears of it once all parts have ended.
  void Run(int part) {
    try {
      run(work, count * part / parts, count * (part + 1) / parts);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }

  detail::RangeFunction run;
  const void* work;
  int64_t count;
  int parts;
  /// The parts from this one on are in the backlog.
  int next_part = 1;
  Job* next_in_backlog = nullptr;
  std::atomic<int> unfinished = parts - 1;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
};

thread_local bool in_a_job = false;

class Workers {
 public:
  void Run(Job& job) {
    const uint32_t ticket = tickets_.fetch_add(2, std::memory_order_relaxed);
    ++callers_;
    Offer(job, ticket);
    const bool backlogged = job.next_part < job.parts;
    if (backlogged) AddToBacklog(job);
    job.Run(0);
    while (backlogged && RunFromBacklog(&job)) {
    }
    for (Worker* worker = first_; worker != nullptr && job.unfinished > 0; worker = worker->next) {
      if (!worker->Claim(ticket)) continue;
      const int part = worker->part;
      worker->state = Worker::kIdle;
      RunPart(job, part, nullptr);
    }
    while (!Poll([&] { return job.unfinished == 0; })) {
    }
    --callers_;
  }

  /// A forked child has none of its parent's threads.
  bool IsOfThisProcess() const { return fork_depth_ == ForkDepth(); }

 private:
  struct alignas(64) Worker {
    /// Any odd state is the ticket of the job that has a part on offer here.
    static constexpr uint32_t kIdle = 0;
    static constexpr uint32_t kClaimed = 2;

    /// Whoever succeeds may use `job` and `part`, until it sets another state.
    bool Claim(uint32_t expected) {
      return state == expected && state.compare_exchange_strong(expected, kClaimed);
    }

    std::atomic<uint32_t> state = kIdle;
    Job* job = nullptr;
    int part = 0;
    std::atomic<Worker*> next = nullptr;
  };

  // A lone caller always offers a worker the same part, whose data may still be in its cache.
  void Offer(Job& job, uint32_t ticket) {
    std::atomic<Worker*>* link = &first_;
    for (int seen = 0; job.next_part < job.parts; ++seen, link = &link->load()->next) {
      const bool may_grow = seen < job.parts - 1 || seen + callers_ < std::ssize(cores_);
      if (*link == nullptr && !(may_grow && Grow(*link))) return;
      Worker& worker = **link;
      if (!worker.Claim(Worker::kIdle)) continue;
      worker.job = &job;
      worker.part = job.next_part++;
      worker.state = ticket;
      worker.state.notify_one();
    }
  }

  // Parts are on offer already, so this must not throw.
  bool Grow(std::atomic<Worker*>& link) {
    const std::lock_guard lock(mutex_);
    if (link != nullptr) return true;
    link = new (std::nothrow) Worker;
    try {
      if (link != nullptr) std::thread([this, &link] { Serve(*link); }).detach();
    } catch (const std::exception&) {
      // With no room for a thread, callers do the parts that they offer to this worker.
    }
    return link != nullptr;
  }

  void AddToBacklog(Job& job) {
    const std::lock_guard lock(mutex_);
    Job** link = &backlog_;
    while (*link != nullptr) link = &(*link)->next_in_backlog;
    *link = &job;
    has_backlog_ = true;
  }

  // Runs a part of `only`, or if that is null, of the oldest job. Returns false if there is none.
  bool RunFromBacklog(const Job* only, Worker* worker = nullptr) {
    std::unique_lock lock(mutex_);
    Job** link = &backlog_;
    while (*link != nullptr && only != nullptr && *link != only) link = &(*link)->next_in_backlog;
    Job* job = *link;
    if (job == nullptr) return false;
    const int part = job->next_part++;
    if (job->next_part == job->parts) *link = job->next_in_backlog;
    has_backlog_ = backlog_ != nullptr;
    lock.unlock();
    RunPart(*job, part, worker);
    return true;
  }

  // A worker is idle before the caller can go on, so that the caller's next job finds it so.
  static void RunPart(Job& job, int part, Worker* worker) {
    job.Run(part);
    if (worker != nullptr) worker->state = Worker::kIdle;
    --job.unfinished;
  }

  [[noreturn]] void Serve(Worker& self) {
    RunOnCores(cores_);
    const FlushSubnormals flush;
    in_a_job = true;
    for (;;) {
      uint32_t state = Worker::kIdle;
      if (!Poll([&] { return (state = self.state) % 2 == 1 || has_backlog_; })) {
        self.state.wait(state);
      } else if (state % 2 == 1) {
        if (self.Claim(state)) RunPart(*self.job, self.part, &self);
      } else if (self.Claim(Worker::kIdle) && !RunFromBacklog(nullptr, &self)) {
        self.state = Worker::kIdle;
      }
    }
  }

  const int fork_depth_ = ForkDepth();
  const std::vector<int64_t> cores_ = UsableCores();
  std::atomic<Worker*> first_ = nullptr;
  std::atomic<bool> has_backlog_ = false;
  // Idle workers poll the line above, so what each call writes is on another.
  alignas(64) std::atomic<uint32_t> tickets_ = 1;
  std::atomic<int> callers_ = 0;
  std::mutex mutex_;  // Guards the backlog, and the adding of workers.
  Job* backlog_ = nullptr;
};

// Never destroyed, since their threads never end.
Workers& TheWorkers() {
  static std::atomic<Workers*> current = nullptr;
  Workers* workers = current;
  if (workers != nullptr && workers->IsOfThisProcess()) return *workers;
  auto fresh = std::make_unique<Workers>();
  return current.compare_exchange_strong(workers, fresh.get()) ? *fresh.release() : *workers;
}

}  // namespace

void detail::RunOnThreads(int threads, int64_t count, int64_t parts, RangeFunction run,
                          const void* work) {
  // The outer job has all the threads that its caller allows.
  if (in_a_job) return run(work, 0, count);
  Job job = {run, work, count, static_cast<int>(std::min({parts, count, int64_t{threads}}))};
  if (OnOpenMpThreads::IsActive()) {
    const RangeFunction run_part = [](const void* erased, int64_t part, int64_t /*end*/) {
      in_a_job = true;
      const_cast<Job*>(static_cast<const Job*>(erased))->Run(static_cast<int>(part));
      in_a_job = false;
    };
    OnOpenMpThreads::Run(threads, job.parts, run_part, &job);
  } else {
    Workers& workers = TheWorkers();
    in_a_job = true;
    workers.Run(job);
    in_a_job = false;
  }
  if (job.failed) std::rethrow_exception(job.failure);
}

}  // namespace lodflow
