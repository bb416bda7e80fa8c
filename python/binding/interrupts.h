// Calls without the GIL, and what may befall them: a signal, or the end of the interpreter.
#pragma once

#include <functional>

struct _ts;  // NOLINT(bugprone-reserved-identifier): Python's PyThreadState.

namespace lodflow::python {

/// Releases the GIL while it lives. If the interpreter ends meanwhile, as it may for a daemon
/// thread, the exit waits for this scope, and the thread never leaves it.
class GilRelease {
 public:
  GilRelease();
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease();

 private:
  _ts* thread_;
};

/// For Options::should_stop. Runs Python's signal handlers, and is true if one raises, or if the
/// interpreter has ended.
bool ShouldStop();

/// Calls `run` without the GIL, and passes on what a signal handler raises during it.
void Interruptibly(const std::function<void()>& run);

}  // namespace lodflow::python
