#include "platform/limits.h"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "platform/error.h"

namespace lodflow {
namespace {

Limit Read(const char* variable, int64_t fallback) {
  const char* given = std::getenv(variable);
  if (given == nullptr || *given == '\0') return {variable, fallback};
  const std::string_view text = given;
  int64_t value = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), value);
  LODFLOW_CHECK(error == std::errc() && stop == text.end() && value > 0,
                "{} is '{}'; it must be a positive whole number, in digits", variable, text);
  return {variable, value};
}

// Linux promises more memory than it has, and kills the process that then uses it.
int64_t MemoryOfProcess() {
  struct sysinfo machine = {};
  sysinfo(&machine);
  rlimit address_space = {};
  getrlimit(RLIMIT_AS, &address_space);
  const uint64_t installed = (machine.totalram + machine.totalswap) * machine.mem_unit;
  return static_cast<int64_t>(std::min<uint64_t>(installed, address_space.rlim_cur));
}

}  // namespace

std::string ToString(const Limit& limit) {
  return Format("the limit of {} ({})", limit.value, limit.variable);
}

const Limit& MaxMemoryBytes() {
  static const Limit limit = Read("LODFLOW_MAX_MEMORY_BYTES", MemoryOfProcess());
  return limit;
}

// A file is in memory together with what is made from it.
const Limit& MaxFileBytes() {
  static const Limit limit = Read("LODFLOW_MAX_FILE_BYTES", MemoryOfProcess() / 2);
  return limit;
}

const Limit& MaxBlockDepth() {
  static const Limit limit = Read("LODFLOW_MAX_BLOCK_DEPTH", 32);
  return limit;
}

const Limit& MaxLoopSteps() {
  static const Limit limit = Read("LODFLOW_MAX_LOOP_STEPS", 100'000'000);
  return limit;
}

}  // namespace lodflow
