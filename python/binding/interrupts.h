// Ctrl-C during a run. Python's handler is called only once the run has let go of the model, since
// a handler may well use the model, to save a checkpoint.
#pragma once

#include <functional>

namespace lodflow::python {

/// For Options::should_stop. It is false outside Interruptibly.
bool CtrlCWasPressed();

/// Calls `run` without the GIL. If Ctrl-C stops it and the handler does not raise, it starts again.
void Interruptibly(const std::function<void()>& run);

}  // namespace lodflow::python
