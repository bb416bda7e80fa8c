#include "framework/stopping.h"

#include <utility>

namespace lodflow {
namespace {

thread_local const StoppableRun* running = nullptr;

}  // namespace

StoppableRun::StoppableRun(const Options& options)
    : options_(options), outer_(std::exchange(running, this)) {}

StoppableRun::~StoppableRun() { running = outer_; }

bool StoppableRun::Encloses(const Options& options) {
  const StoppableRun* run = running;
  while (run != nullptr && &run->options_ != &options) run = run->outer_;
  return run != nullptr;
}

void StopSignal::Check() {
  const bool asks = !raised_ && running != nullptr && running->options_.should_stop;
  if (asks && running->options_.should_stop()) raised_ = true;
  if (raised_) throw Interrupted();
}

}  // namespace lodflow
