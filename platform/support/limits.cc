#include "platform/support/limits.h"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "platform/error.h"
#include "platform/support/cgroup.h"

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

// Some functions call themselves for each level of nesting, so a depth must suit the stack.
Limit ReadDepth(const char* variable, int64_t fallback, int64_t highest) {
  const int64_t wanted = Read(variable, fallback).value;
  return {variable, std::min(wanted, highest), wanted >= highest};
}

rlim_t AddressSpace() {
  rlimit address_space = {};
  getrlimit(RLIMIT_AS, &address_space);
  return address_space.rlim_cur;
}

// Linux promises more memory than it has, and kills the process that then uses it.
int64_t MemoryOfProcess() {
  struct sysinfo machine = {};
  sysinfo(&machine);
  static const CgroupLimits group = ReadCgroupLimits();
  const auto allowed = [&](uint64_t units, std::optional<int64_t> limit) {
    return std::min<uint64_t>(units * machine.mem_unit, limit.value_or(INT64_MAX));
  };
  const uint64_t total =
      allowed(machine.totalram, group.memory_bytes) + allowed(machine.totalswap, group.swap_bytes);
  return static_cast<int64_t>(std::min<uint64_t>(total, AddressSpace()));
}

}  // namespace

std::string ToString(const Limit& limit) {
  return Format("the limit of {} ({}{})", limit.value, limit.variable,
                limit.is_highest ? ", which goes no higher" : "");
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
  static const Limit limit = ReadDepth("LODFLOW_MAX_BLOCK_DEPTH", 32, 256);
  return limit;
}

const Limit& MaxLoDLevels() {
  static const Limit limit = ReadDepth("LODFLOW_MAX_LOD_LEVELS", kDefaultLoDLevels, 1000);
  return limit;
}

// The default leaves room for a tensor's axes, and for the objects around it.
const Limit& MaxJsonDepth() {
  static const Limit limit = ReadDepth("LODFLOW_MAX_JSON_DEPTH", MaxLoDLevels().value + 16, 2000);
  return limit;
}

const Limit& MaxLoopSteps() {
  static const Limit limit = Read("LODFLOW_MAX_LOOP_STEPS", 100'000'000);
  return limit;
}

std::string UlimitHint() {
  const rlim_t bytes = AddressSpace();
  return bytes == RLIM_INFINITY ? "" : Format("; `ulimit -v` allows {} bytes", bytes);
}

}  // namespace lodflow
