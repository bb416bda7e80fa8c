#include "framework/runtime/stopping.h"

#include <utility>

namespace lodflow {
namespace {

thread_local const Options* running = nullptr;

}  // namespace

StoppableRun::StoppableRun(const Options& options) : outer_(std::exchange(running, &options)) {}

StoppableRun::~StoppableRun() { running = outer_; }

void StopSignal::Check() {
  if (!raised_ && running != nullptr && running->should_stop && running->should_stop())
    raised_ = true;
  if (raised_) throw Interrupted();
}

}  // namespace lodflow
