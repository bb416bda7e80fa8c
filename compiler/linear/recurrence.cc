#include "compiler/linear/recurrence.h"

#include <algorithm>
#include <numeric>

#include "compiler/analysis/formulas_of.h"
#include "compiler/linear/elements.h"
#include "compiler/loops/row_wise.h"

namespace lodflow::linear {

int64_t RowSize(const ScanEditor& e, const std::string& name) {
  const Dims& dims = e.ShapeOf(name).dims();
  return dims.rank() > 0 ? dims.With(0, 1).Product() : kUnknown;
}

Recurrence::Recurrence(const ScanEditor& editor, bool chained)
    : e_(editor), groups_(editor.scan.states.size()) {
  const std::vector<Scan::State>& states = e_.scan.states;
  for (int s = 0; s < std::ssize(states); ++s) sources_[states[s].old] = {s};
  for (const OpDesc& op : e_.step()) {
    std::set<int> all;
    for (const std::string& name : AccessOf(e_.program, op).reads) {
      if (sources_.contains(name)) all.merge(std::set(sources_.at(name)));
    }
    if (all.empty()) continue;
    for (const std::string& name : op.Writes()) sources_[name] = all;
  }

  NameSet needed;
  std::iota(groups_.begin(), groups_.end(), 0);
  for (int s = 0; s < std::ssize(states); ++s) {
    needed.insert(states[s].next);
    const auto sources = sources_.find(states[s].next);
    for (int other = 0; other < std::ssize(states); ++other) {
      const int from = groups_[other], to = groups_[s];
      const int64_t size = RowSize(e_, states[s].old), other_size = RowSize(e_, states[other].old);
      const bool depends = sources != sources_.end() && sources->second.contains(other);
      if (other_size == size || (depends && (!chained || other_size > size)))
        std::ranges::replace(groups_, from, to);
    }
  }
  const auto recurs = [&](const std::string& name) {
    return needed.contains(name) && sources_.contains(name);
  };
  for (size_t i = e_.step().size(); i-- > 0;) {
    const OpDesc& op = e_.step()[i];
    if (std::ranges::none_of(op.Writes(), recurs)) continue;
    ops_.insert(ops_.begin(), &op);
    needed.merge(AccessOf(e_.program, op).reads);
  }
}

bool Recurrence::LooksAffine() const {
  return !groups_.empty() &&
         std::ranges::all_of(ops_, [&](const OpDesc* op) { return IsAffine(*op); });
}

bool Recurrence::IsAffine(const OpDesc& op) const {
  if (op.SubBlock() || !IsRowWise(e_, op)) return false;
  const auto of_state = [&](const std::string& name) { return sources_.contains(name); };
  if (const std::optional<Formulas> formulas = FormulasOf(op)) {
    return IsAffineIn(formulas->value,
                      {of_state(op.Input("X")[0]), std::ranges::any_of(op.Input("Y"), of_state)});
  }
  if (const std::optional<ReducedAxes> reduced = PropertiesIn(e_, op).Reduces())
    return reduced->by == ReducedAxes::By::kSum || reduced->by == ReducedAxes::By::kMean;
  return cells::IsLinearPrimitive(op, std::ranges::count_if(op.Reads(), of_state));
}

std::set<int> Recurrence::GroupsOf(const Names& names) const {
  std::set<int> groups;
  for (const std::string& name : names) {
    if (!sources_.contains(name)) continue;
    for (const int state : sources_.at(name)) groups.insert(groups_[state]);
  }
  return groups;
}

}  // namespace lodflow::linear
