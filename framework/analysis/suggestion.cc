#include "framework/analysis/suggestion.h"

#include <algorithm>
#include <cctype>
#include <numeric>

namespace lodflow {
namespace {

// The fewest insertions, deletions, changes and swaps of neighbours, disregarding case.
size_t Distance(std::string_view a, std::string_view b) {
  const auto same = [&](size_t i, size_t j) {
    return std::tolower(static_cast<unsigned char>(a[i - 1])) ==
           std::tolower(static_cast<unsigned char>(b[j - 1]));
  };
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<size_t> last = row;
  std::vector<size_t> before_last = row;
  for (size_t i = 1; i <= a.size(); ++i) {
    before_last.swap(last);
    last.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({last[j] + 1, row[j - 1] + 1, last[j - 1] + (same(i, j) ? 0 : 1)});
      if (i > 1 && j > 1 && same(i, j - 1) && same(i - 1, j)) {
        row[j] = std::min(row[j], before_last[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::string NearestName(std::string_view name, const Names& known) {
  constexpr size_t kLongest = 256;  // The work grows with the square of the length.
  constexpr size_t kMaxSlips = 3;
  if (name.size() > kLongest) return "";
  size_t least = std::min(name.size() / 3, kMaxSlips) + 1;
  std::string nearest;
  for (const std::string& other : known) {
    if (other == name || other.size() > name.size() + kMaxSlips) continue;
    if (const size_t distance = Distance(name, other); distance < least) {
      least = distance;
      nearest = other;
    }
  }
  return nearest;
}

std::string Suggestion(std::string_view name, const Names& known) {
  const std::string nearest = NearestName(name, known);
  return nearest.empty() ? "" : Format("; did you mean '{}'?", nearest);
}

std::string Suggestion(std::string_view name, const BlockDesc& block) {
  Names known;
  for (const VarDesc& var : block.vars()) known.push_back(var.name);
  return Suggestion(name, known);
}

}  // namespace lodflow
