#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace lodflow {

/// Reports training on standard error: about once a second, and at the end of each epoch.
class Progress {
 public:
  Progress(std::string loss_name, int epochs_done, int epochs)
      : loss_name_(std::move(loss_name)), epochs_(epochs), epoch_(epochs_done + 1) {}

  void Add(double loss);
  void EndEpoch();

 private:
  using Clock = std::chrono::steady_clock;
  void Report();

  std::string loss_name_;
  int epochs_;
  int epoch_;
  int64_t batches_ = 0;
  int64_t unreported_ = 0;
  double unreported_loss_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_report_ = start_;
};

}  // namespace lodflow
