// Cuts each row into column chunks. A slice or a concat puts a cut in a row, and each cut spreads
// to the rows that are combined with that one, until nothing changes. The number of units is then
// the width, among those between two cuts, for which the step costs least.
#include <algorithm>
#include <set>

#include "compiler/cells/row_graph.h"

namespace lodflow::cells {
namespace {

constexpr size_t kMaxChunks = 24;

// Where the chunks of each row end.
using Ends = std::vector<std::set<int64_t>>;

class Cutter {
 public:
  explicit Cutter(const RowGraph& graph) : graph_(graph) {
    for (const Row& row : graph.rows) ends_.push_back({row.width});
  }

  Ends Cut() {
    while (std::exchange(changed_, false)) {
      for (int r = 0; r < std::ssize(graph_.rows); ++r) Visit(r);
      for (const auto& [old, next] : graph_.states) Match(old, next, 0);
    }
    return ends_;
  }

 private:
  void Visit(int r) {
    const Row& row = graph_.rows[r];
    int64_t first = 0;
    for (const int operand : row.operands) {
      const int64_t width = graph_.rows[operand].width;
      if (row.kind == Row::Kind::kMap && width == row.width) Match(operand, r, 0);
      if (row.kind == Row::Kind::kSlice) Match(r, operand, row.first);
      if (row.kind == Row::Kind::kConcat) Match(operand, r, std::exchange(first, first + width));
    }
  }

  // `part` lies in `whole`, from column `first` on.
  void Match(int part, int whole, int64_t first) {
    if (first > 0) Insert(whole, first);
    for (const int64_t end : ends_[part]) Insert(whole, first + end);
    for (const int64_t end : ends_[whole]) {
      if (end > first && end < first + graph_.rows[part].width) Insert(part, end - first);
    }
  }

  void Insert(int row, int64_t end) {
    changed_ |= ends_[row].insert(end).second;
    if (ends_[row].size() > kMaxChunks) {
      throw Obstacle{Format("the step cuts a row into more than {} column chunks", kMaxChunks)};
    }
  }

  const RowGraph& graph_;
  Ends ends_;
  bool changed_ = true;
};

Cuts CutAt(const Ends& ends, int64_t units) {
  Cuts cuts = {units};
  for (const std::set<int64_t>& row : ends) {
    std::vector<int64_t>& widths = cuts.widths.emplace_back();
    int64_t column = 0;
    for (const int64_t end : row) {
      while (column < end && widths.size() <= kMaxChunks) {
        column += widths.emplace_back(std::min(units, end - column));
      }
    }
  }
  return cuts;
}

// A rough count of a step's operations. Few units waste less on padding, but each chunk has a
// price.
double CostOf(const RowGraph& graph, const Cuts& cuts) {
  constexpr double kEachChunk = 32;
  constexpr double kMultiplyAddsPerOperation = 16;
  const auto units = static_cast<double>(cuts.units);
  double cost = 0;
  for (size_t r = 0; r < graph.rows.size(); ++r) {
    const auto chunks = static_cast<double>(cuts.widths[r].size());
    if (chunks > kMaxChunks) return HUGE_VAL;
    cost += chunks * (units + kEachChunk);
    if (graph.rows[r].kind != Row::Kind::kGemm) continue;
    const auto operands = static_cast<double>(cuts.widths[graph.rows[r].operands[0]].size());
    cost += operands * chunks * units * units / kMultiplyAddsPerOperation;
  }
  return cost;
}

}  // namespace

Cuts CutRows(const RowGraph& graph) {
  const Ends ends = Cutter(graph).Cut();
  std::set<int64_t> sizes;
  for (const std::set<int64_t>& row : ends) {
    int64_t begin = 0;
    for (const int64_t end : row) sizes.insert(end - std::exchange(begin, end));
  }
  return CutAt(ends, std::ranges::min(sizes, {}, [&](int64_t units) {
                 return CostOf(graph, CutAt(ends, units));
               }));
}

}  // namespace lodflow::cells
