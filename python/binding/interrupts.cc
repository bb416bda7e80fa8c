#include "python/binding/interrupts.h"

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <ctime>
#include <optional>

#include "framework/options.h"

namespace lodflow::python {
namespace {

// Asking Python takes the GIL, which a short run should never have to.
constexpr double kSecondsBetweenChecks = 0.1;

thread_local std::optional<double> next_check;

// The coarse clock takes a few nanoseconds, which is little even beside the smallest operator.
double Now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

struct Watch {
  Watch() { next_check = Now() + kSecondsBetweenChecks; }
  ~Watch() { next_check.reset(); }
};

}  // namespace

bool CtrlCWasPressed() {
  if (!next_check || Now() < *next_check) return false;
  next_check = Now() + kSecondsBetweenChecks;
  if (gettid() != getpid()) return false;  // Only the main thread gets signals.
  const nanobind::gil_scoped_acquire acquired;
  return PyOS_InterruptOccurred() != 0;
}

void Interruptibly(const std::function<void()>& run) {
  while (true) {
    try {
      const nanobind::gil_scoped_release released;
      const Watch watch;
      return run();
    } catch (const Interrupted&) {
      PyErr_SetInterrupt();  // Asking about the signal has cleared it.
      if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
    }
  }
}

}  // namespace lodflow::python
