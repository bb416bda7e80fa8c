#include "platform/data_type.h"

#include <algorithm>
#include <array>

namespace lodflow {
namespace {

constexpr std::array<std::string_view, kNumDataTypes> kNames = {
    "bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"};
constexpr std::array<int, kNumDataTypes> kCodes = {0, 20, 21, 2, 3, 4, 22, 5, 6};

}  // namespace

std::string_view ToString(DataType type) { return kNames[static_cast<int>(type)]; }

DataType ParseDataType(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  LODFLOW_CHECK(found != kNames.end(), "unknown dtype '{}'; the types are {}", name, Join(kNames));
  return static_cast<DataType>(found - kNames.begin());
}

int ToCode(DataType type) { return kCodes[static_cast<int>(type)]; }

std::optional<DataType> FindDataType(int64_t code) {
  const auto* found = std::ranges::find(kCodes, code);
  if (found == kCodes.end()) return std::nullopt;
  return static_cast<DataType>(found - kCodes.begin());
}

}  // namespace lodflow
