// How the states of a scan depend on each other.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "compiler/loops/scan_editor.h"

namespace lodflow::linear {

/// The number of values that a variable has for one sequence, or kUnknown.
int64_t RowSize(const ScanEditor& editor, const std::string& name);

class Recurrence {
 public:
  /// If it is `chained`, a state may depend on a smaller one without joining its group.
  explicit Recurrence(const ScanEditor& editor, bool chained = false);

  /// The operators on the way from the old states to the next ones, in order.
  const std::vector<const OpDesc*>& ops() const { return ops_; }
  /// Whether each of those is affine in the states, even if it mixes their elements.
  bool LooksAffine() const;

  /// States are in one *group* if they have one size, or if one depends on the other. Each group
  /// can be a scan of its own. This gives the groups that some variables are computed from.
  std::set<int> GroupsOf(const Names& names) const;

 private:
  bool IsAffine(const OpDesc& op) const;

  const ScanEditor& e_;
  std::map<std::string, std::set<int>> sources_;  // The states that a variable is computed from.
  std::vector<int> groups_;
  std::vector<const OpDesc*> ops_;
};

}  // namespace lodflow::linear
