#include "platform/support/number_text.h"

#include <charconv>
#include <clocale>
#include <cmath>
#include <cstdlib>
#include <string>

namespace lodflow {

std::optional<WrittenNumber> ParseNumber(std::string_view text) {
  int64_t whole = 0;
  if (const auto [stop, error] = std::from_chars(text.begin(), text.end(), whole);
      error == std::errc() && stop == text.end()) {
    return WrittenNumber{std::copysign(static_cast<double>(whole), text[0] == '-' ? -1 : 1), whole};
  }
  double real = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), real);
  if (error == std::errc::invalid_argument || stop != text.end()) return std::nullopt;
  if (error == std::errc()) return WrittenNumber{real};
  // from_chars does not tell a number that is too small from one that is too large.
  static auto* const plain = newlocale(LC_ALL_MASK, "C", nullptr);
  return WrittenNumber{strtod_l(std::string(text).c_str(), nullptr, plain)};
}

}  // namespace lodflow
