// An OpenMP region ends only when every thread of its team has had a turn on a core. With the many
// short regions of a loop, that makes a run over ten times slower on a busy machine. Here a worker
// only helps: the caller does every part that no worker has claimed.
#include "platform/cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <exception>
#include <memory>
#include <system_error>
#include <thread>
#include <utility>

#include "platform/cpu/cores.h"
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
    if (busy_.exchange(true, std::memory_order_acquire)) return job.run(job.work, 0, job.count);
    const std::unique_ptr<std::atomic<bool>, Release> turn(&busy_);
    while (std::ssize(offers_) < threads - 1) {
      Offer* offer = &offers_.emplace_back();
      offer->part = static_cast<int>(offers_.size());
      try {
        std::thread([this, offer] { Serve(*offer); }).detach();
      } catch (const std::system_error&) {
        // With no room for a thread, the caller does this part too.
      }
    }

    job_ = job;
    unfinished_ = job.parts - 1;
    for (int i = 0; i < job.parts - 1; ++i) {
      offers_[i].open = 1;
      offers_[i].open.notify_one();
    }
    RunPart(0);
    for (int i = job.parts - 2; i >= 0; --i) Claim(offers_[i]);
    while (!Poll([&] { return unfinished_ == 0; })) {
    }
    if (!failed_) return;
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  /// A forked child has none of its parent's threads.
  bool IsOfThisProcess() const { return fork_depth_ == ForkDepth(); }

 private:
  struct Release {
    void operator()(std::atomic<bool>* busy) const {
      busy->store(false, std::memory_order_release);
    }
  };

  // A worker is always offered the same part, whose data is then likely to be in its cache.
  struct alignas(64) Offer {
    std::atomic<int> open = 0;
    int part = 0;
  };

  // A part that needs memory may find none. The caller hears of it once all parts have ended.
  void RunPart(int part) {
    try {
      job_.Run(part);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  // `job_` cannot change while a part of it is claimed and unfinished.
  void Claim(Offer& offer) {
    if (offer.open == 0 || offer.open.exchange(0) == 0) return;
    RunPart(offer.part);
    --unfinished_;
  }

  [[noreturn]] void Serve(Offer& offer) {
    RunOnCores(cores_);
    const FlushSubnormals flush;
    for (;; Claim(offer)) {
      if (!Poll([&] { return offer.open != 0; })) offer.open.wait(0);
    }
  }

  const int fork_depth_ = ForkDepth();
  const std::vector<int64_t> cores_ = UsableCores();
  std::atomic<bool> busy_ = false;
  std::deque<Offer> offers_;
  Job job_ = {};
  std::atomic<int> unfinished_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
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
  TheWorkers().Run({run, work, count, static_cast<int>(std::min({parts, count, int64_t{threads}}))},
                   threads);
}

}  // namespace lodflow
