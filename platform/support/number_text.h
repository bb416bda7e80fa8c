#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace lodflow {

struct WrittenNumber {
  /// The nearest double, which beyond their range is zero or infinite.
  double real = 0;
  /// The exact value, if it is written as an integer and fits.
  std::optional<int64_t> whole;
};

/// Reads "12", "-1.5e3", "NaN" or "Infinity", whatever the locale. Nothing if it is no number.
std::optional<WrittenNumber> ParseNumber(std::string_view text);

}  // namespace lodflow
