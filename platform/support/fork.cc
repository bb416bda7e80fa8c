// A readers-writer lock, with guards as the readers and a fork as the writer. Each thread counts
// itself in a cache line of its own, so that guards do not contend.
#include "platform/support/fork.h"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

namespace lodflow {
namespace {

struct alignas(64) Counter {
  std::atomic<int> guards = 0;
};

std::array<Counter, 64> counters;
std::atomic<unsigned> next_counter = 0;
std::atomic<bool> forking = false;
int fork_depth = 0;

struct Thread {
  Counter* counter = nullptr;
  int guards = 0;
};
thread_local Thread self;

// A thread with a guard may be waiting for another that needs one, so the fork gives way to both.
void BeforeFork() {
  const auto idle = [](const Counter& counter) { return counter.guards == 0; };
  for (;; std::this_thread::yield()) {
    if (forking.exchange(true)) continue;
    if (std::ranges::all_of(counters, idle)) return;
    forking = false;
  }
}

void InParent() { forking = false; }

// Other threads may have counted themselves just before they saw the fork.
void InChild() {
  for (Counter& counter : counters) counter.guards = 0;
  ++fork_depth;
  forking = false;
}

const int registered = pthread_atfork(BeforeFork, InParent, InChild);

}  // namespace

void ForkGuard::Enter() {
  Thread& thread = self;
  if (thread.guards++ > 0) return;
  if (thread.counter == nullptr) thread.counter = &counters[next_counter++ % counters.size()];
  for (++thread.counter->guards; forking; ++thread.counter->guards) {
    --thread.counter->guards;
    while (forking) std::this_thread::yield();
  }
}

void ForkGuard::Leave() {
  Thread& thread = self;
  if (--thread.guards == 0) thread.counter->guards.fetch_sub(1, std::memory_order_release);
}

int ForkDepth() { return fork_depth; }

}  // namespace lodflow
