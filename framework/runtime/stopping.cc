#include "framework/runtime/stopping.h"

#include <utility>

namespace lodflow {
namespace {

thread_local const StopCondition* running = nullptr;

}  // namespace

StoppableRun::StoppableRun(const StopCondition& should_stop)
    : outer_(std::exchange(running, &should_stop)) {}

StoppableRun::~StoppableRun() { running = outer_; }

void StopSignal::Check() {
  if (!raised_ && running != nullptr && *running && (*running)()) raised_ = true;
  if (raised_) throw Interrupted();
}

}  // namespace lodflow
