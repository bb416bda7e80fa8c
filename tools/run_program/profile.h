#pragma once

#include <fstream>
#include <map>
#include <span>
#include <string>

#include "framework/options.h"

namespace lodflow {

/// Writes a Chrome trace as runs come in, and adds up the time of each operator.
class Profile {
 public:
  explicit Profile(std::string path);
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile();

  void Add(std::span<const OperatorTime> times);
  /// Completes the trace, and returns a table of the costliest operators.
  std::string Finish();

 private:
  using Microseconds = std::chrono::duration<double, std::micro>;
  struct Total {
    Microseconds time{};
    int64_t calls = 0;
  };

  std::string path_;
  std::ofstream trace_;
  int64_t events_ = 0;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::map<std::string, Total> totals_;
};

}  // namespace lodflow
