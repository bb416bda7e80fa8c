#include "tools/run_program/progress.h"

#include <iostream>

#include "platform/error.h"

namespace lodflow {

void Progress::Add(double loss) {
  unreported_loss_ += loss;
  ++batches_;
  ++unreported_;
  if (Clock::now() - last_report_ >= std::chrono::seconds(1)) Report();
}

void Progress::EndEpoch() {
  if (unreported_ > 0) Report();
  ++epoch_;
  batches_ = 0;
}

void Progress::Report() {
  last_report_ = Clock::now();
  const std::chrono::duration<double> elapsed = last_report_ - start_;
  std::cerr << Format("epoch {}/{}  batch {:>6}  {} {:.4f}  {:5.1f} s\n", epoch_, epochs_, batches_,
                      loss_name_, unreported_loss_ / static_cast<double>(unreported_),
                      elapsed.count());
  unreported_ = 0;
  unreported_loss_ = 0;
}

}  // namespace lodflow
