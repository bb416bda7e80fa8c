#include "python/binding/interrupts.h"

#include <nanobind/nanobind.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <ctime>
#include <exception>
#include <thread>
#include <utility>

#include "framework/options.h"
#include "platform/cpu/subnormals.h"

namespace lodflow::python {
namespace {

// Asking Python takes the GIL, which a short run should never have to.
constexpr double kSecondsBetweenChecks = 0.1;

// The coarse clock takes a few nanoseconds, which is little even beside the smallest operator.
double Now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

struct Watch;
thread_local Watch* watch = nullptr;

// A handler may start a run of its own, so these nest.
struct Watch {
  ~Watch() { watch = outer; }

  Watch* outer = std::exchange(watch, this);
  double next_check = Now() + kSecondsBetweenChecks;
  std::exception_ptr raised;
};

std::atomic<int> calls_under_way = 0;
std::atomic<bool> exiting = false;

// After this, the process destroys the static objects that a call uses.
void EndCalls() {
  exiting = true;
  while (calls_under_way > 0) std::this_thread::yield();
}

[[noreturn]] void SleepUntilExit() {
  while (true) pause();
}

// Once it has begun to end, Python stops a thread that asks for the GIL with pthread_exit. That
// unwinds the stack, which aborts the process at the first `noexcept`.
[[gnu::noinline]] void TakeGil(PyThreadState* thread) {
  struct StopUnwinding {
    ~StopUnwinding() {
      if (!returned) SleepUntilExit();
    }
    bool returned = false;
  } stop;
  if (exiting) return;
  PyEval_RestoreThread(thread);
  stop.returned = true;
}

}  // namespace

GilRelease::GilRelease() {
  [[maybe_unused]] static const int registered =
      Py_AtExit(EndCalls) + pthread_atfork(nullptr, nullptr, [] { calls_under_way = 0; });
  ++calls_under_way;
  thread_ = PyEval_SaveThread();
}

GilRelease::~GilRelease() {
  --calls_under_way;
  TakeGil(thread_);
}

bool ShouldStop() {
  if (exiting.load(std::memory_order_relaxed)) return true;
  Watch* const own = watch;
  if (own == nullptr || Now() < own->next_check) return false;
  if (syscall(SYS_gettid) == getpid()) {  // Only the main thread gets signals.
    const nanobind::gil_scoped_acquire acquired;
    const FlushSubnormals as_python_expects(false);
    if (PyErr_CheckSignals() != 0) own->raised = std::make_exception_ptr(nanobind::python_error());
  }
  own->next_check = Now() + kSecondsBetweenChecks;
  return own->raised != nullptr;
}

void Interruptibly(const std::function<void()>& run) {
  Watch own;
  try {
    const GilRelease released;
    run();
  } catch (const Interrupted&) {
    std::rethrow_exception(own.raised);
  }
}

}  // namespace lodflow::python
