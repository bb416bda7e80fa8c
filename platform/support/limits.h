// The limits that an environment variable adjusts. Each is read once; docs/robustness.md has them.
#pragma once

#include <cstdint>
#include <string>

namespace lodflow {

struct Limit {
  const char* variable;
  int64_t value;
  /// Whether a higher setting would make no difference.
  bool is_highest = false;
};

inline constexpr int kDefaultLoDLevels = 64;

/// "the limit of 32 (LODFLOW_MAX_BLOCK_DEPTH)"
std::string ToString(const Limit& limit);

const Limit& MaxMemoryBytes();
const Limit& MaxFileBytes();
const Limit& MaxBlockDepth();
const Limit& MaxLoDLevels();
const Limit& MaxJsonDepth();
const Limit& MaxLoopSteps();

/// For when the system refuses memory: "; `ulimit -v` allows 4096000 bytes", or "".
std::string UlimitHint();

}  // namespace lodflow
