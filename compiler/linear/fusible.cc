#include "compiler/linear/fusible.h"

#include <algorithm>

#include "compiler/analysis/formulas_of.h"
#include "compiler/cells/row_graph.h"
#include "compiler/linear/recurrence.h"
#include "compiler/loops/row_wise.h"
#include "operators/tensor/fill.h"

namespace lodflow::linear {
namespace {

enum class Work { kElementwise, kSum, kOther };

Work WorkOf(const ScanEditor& e, const OpDesc& op) {
  if (op.SubBlock()) return Work::kOther;
  if (FilledValue(op)) return Work::kElementwise;
  if (!IsRowWise(e, op)) return Work::kOther;
  if (FormulasOf(op) || cells::IsElementwisePrimitive(op)) return Work::kElementwise;
  if (const std::optional<ReducedAxes> reduced = PropertiesIn(e, op).Reduces()) {
    return reduced->by == ReducedAxes::By::kSum || reduced->by == ReducedAxes::By::kMean
               ? Work::kSum
               : Work::kOther;
  }
  const std::optional<cells::MatrixSizes> sizes = cells::BatchedProductOf(e, op);
  if (!sizes || std::min({sizes->m, sizes->k, sizes->n}) > 1) return Work::kOther;
  return sizes->k == 1 ? Work::kElementwise : Work::kSum;
}

const OpDesc* FirstThatMixes(const ScanEditor& e, const Recurrence& recurrence) {
  const auto found = std::ranges::find_if(
      recurrence.ops(), [&](const OpDesc* op) { return WorkOf(e, *op) != Work::kElementwise; });
  return found != recurrence.ops().end() ? *found : nullptr;
}

}  // namespace

void CheckElementwise(const ScanEditor& e) {
  if (const OpDesc* op = FirstThatMixes(e, Recurrence(e)))
    throw Obstacle{Format("{}: it mixes the elements of a state", op->Where())};
}

std::optional<NameSet> FusibleValues(const ScanEditor& e) {
  if (!e.scan.flat || e.scan.states.empty()) return std::nullopt;
  const Recurrence recurrence(e);
  if (FirstThatMixes(e, recurrence) != nullptr) return std::nullopt;
  int64_t state_size = 0;
  for (const Scan::State& state : e.scan.states) {
    if (RowSize(e, state.old) <= 0) return std::nullopt;
    state_size = std::max(state_size, RowSize(e, state.old));
  }
  NameSet too_late, fusible;
  for (const OpDesc& op : e.step()) {
    const Names writes = op.Writes();
    const Work work = WorkOf(e, op);
    // What is much smaller than a state would be computed again for each element that it meets.
    const bool large = std::ranges::any_of(
        writes, [&](const std::string& name) { return RowSize(e, name) > state_size / 4; });
    const size_t groups = recurrence.GroupsOf(writes).size();
    const auto is_late = [&](const std::string& name) { return too_late.contains(name); };
    const bool of_state = groups > 0;
    const bool late = groups > 1 || std::ranges::any_of(AccessOf(e.program, op).reads, is_late);
    if (of_state && (late || work != Work::kElementwise))
      too_late.insert(writes.begin(), writes.end());
    if (of_state ? !late && work != Work::kOther : large && work == Work::kElementwise)
      fusible.insert(writes.begin(), writes.end());
  }
  return fusible;
}

}  // namespace lodflow::linear
