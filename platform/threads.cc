// An OpenMP region ends only when every thread of its team has had a turn on a core. With the many
// short regions of a loop, that makes a run over ten times slower on a busy machine. Here a worker
// only helps: the caller does every part that no worker has claimed.
#include "platform/threads.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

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

class Workers {
 public:
  struct Job {
    detail::RangeFunction run;
    const void* work;
    int64_t count;
    int parts;

    void Run(int part) const { run(work, count * part / parts, count * (part + 1) / parts); }
  };

  void Run(const Job& job, int threads) {
    // While the workers help another call, the cores are in use anyway.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return job.run(job.work, 0, job.count);
    for (; started_ < threads - 1; ++started_) std::thread([this] { Serve(); }).detach();

    job_ = job;
    unfinished_ = job.parts - 1;
    unclaimed_ = job.parts - 1;
    unclaimed_.notify_all();
    job.Run(0);
    Help();
    while (!Poll([&] { return unfinished_ == 0; })) {
    }
  }

 private:
  // `job_` cannot change while a part of it is claimed and unfinished.
  void Help() {
    for (int part = unclaimed_; part > 0;) {
      if (!unclaimed_.compare_exchange_weak(part, part - 1)) continue;
      job_.Run(part);
      --unfinished_;
      part = unclaimed_;
    }
  }

  [[noreturn]] void Serve() {
    for (;; Help()) {
      if (!Poll([&] { return unclaimed_ > 0; })) unclaimed_.wait(0);
    }
  }

  std::mutex mutex_;
  int started_ = 0;
  Job job_ = {};
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
};

}  // namespace

int DefaultThreads() { return omp_get_max_threads(); }

void detail::RunOnThreads(int threads, int64_t count, int64_t parts, RangeFunction run,
                          const void* work) {
  static auto* const workers = new Workers;  // Never destroyed, since its threads never end.
  workers->Run({run, work, count, static_cast<int>(std::min({parts, count, int64_t{threads}}))},
               threads);
}

}  // namespace lodflow
