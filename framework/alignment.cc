#include "framework/alignment.h"

#include <algorithm>

#include "platform/error.h"

namespace lodflow {
namespace {

bool CutRowsAlike(const LoD& a, int a_level, const LoD& b, int b_level) {
  if (a.NumElements(a_level) != b.NumElements(b_level)) return false;
  for (int64_t i = 0; i < a.NumElements(a_level); ++i) {
    if (a.Rows(a_level, {i, i + 1}) != b.Rows(b_level, {i, i + 1})) return false;
  }
  return true;
}

bool HasLevelsOf(const LoD& deep, const LoD& shallow) {
  int found = 0;
  for (int level = 0; level < deep.NumLevels() && found < shallow.NumLevels(); ++level) {
    if (CutRowsAlike(deep, level, shallow, found)) ++found;
  }
  return found == shallow.NumLevels();
}

std::optional<std::string> Difference(std::span<const int64_t> a, std::span<const int64_t> b) {
  if (a.size() != b.size()) {
    return Format("the first has {} sequences and the second has {}", a.size() - 1, b.size() - 1);
  }
  const int64_t end = std::ranges::mismatch(a, b).in1 - a.begin();
  if (end == std::ssize(a)) return std::nullopt;
  return Format("sequence {} has the length {} in the first and {} in the second", end - 1,
                a[end] - a[end - 1], b[end] - b[end - 1]);
}

}  // namespace

std::optional<std::string> Misalignment(const LoD& first, const LoD& second) {
  if (first.empty() || second.empty() || first == second) return std::nullopt;
  if (first.NumLevels() != second.NumLevels()) {
    if (HasLevelsOf(first, second) || HasLevelsOf(second, first)) return std::nullopt;
    return Format("the first has the LoD {} and the second has {}", first, second);
  }
  for (int level = 0; level < first.NumLevels(); ++level) {
    if (const auto difference = Difference(first[level], second[level])) {
      return first.NumLevels() == 1 ? *difference : Format("at level {}, {}", level, *difference);
    }
  }
  return std::nullopt;
}

void FailToLineUp(std::string_view first, std::string_view second, std::string_view misalignment) {
  Fail("the sequences of {} and {} do not line up: {}", first, second, misalignment);
}

}  // namespace lodflow
