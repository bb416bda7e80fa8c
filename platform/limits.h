// The limits that an environment variable adjusts. Each is read once; docs/robustness.md has them.
#pragma once

#include <cstdint>
#include <string>

namespace lodflow {

struct Limit {
  const char* variable;
  int64_t value;
};

/// "the limit of 32 (LODFLOW_MAX_BLOCK_DEPTH)"
std::string ToString(const Limit& limit);

const Limit& MaxMemoryBytes();
const Limit& MaxFileBytes();
const Limit& MaxBlockDepth();
const Limit& MaxLoopSteps();

}  // namespace lodflow
