#include "compiler/linear/fusible.h"

#include <algorithm>

#include "compiler/analysis/formulas_of.h"
#include "compiler/cells/row_graph.h"
#include "compiler/loops/row_wise.h"
#include "operators/tensor/fill.h"

namespace lodflow::linear {
namespace {

enum class Work { kElementwise, kSum, kOther };

// The number of values that a variable has for one sequence, or kUnknown.
int64_t RowSize(const ScanEditor& e, const std::string& name) {
  const Dims& dims = e.ShapeOf(name).dims();
  return dims.rank() > 0 ? dims.With(0, 1).Product() : kUnknown;
}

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

}  // namespace

std::optional<NameSet> FusibleValues(const ScanEditor& e) {
  if (!e.scan.flat || e.scan.states.empty()) return std::nullopt;
  NameSet from_states, too_late, fusible;
  int64_t state_size = std::numeric_limits<int64_t>::max();
  for (const Scan::State& state : e.scan.states) {
    from_states.insert(state.old);
    state_size = std::min(state_size, RowSize(e, state.old));
  }
  if (state_size <= 0) return std::nullopt;
  for (const OpDesc& op : e.step()) {
    const NameSet reads = AccessOf(e.program, op).reads;
    const Names writes = op.Writes();
    const auto reads_any = [&](const NameSet& names) {
      return std::ranges::any_of(reads,
                                 [&](const std::string& name) { return names.contains(name); });
    };
    const Work work = WorkOf(e, op);
    // What is much smaller than a state would be computed again for each element that it meets.
    const bool large = std::ranges::any_of(
        writes, [&](const std::string& name) { return RowSize(e, name) > state_size / 4; });
    const bool of_state = reads_any(from_states), late = reads_any(too_late);
    if (of_state) from_states.insert(writes.begin(), writes.end());
    if (of_state && (late || work != Work::kElementwise))
      too_late.insert(writes.begin(), writes.end());
    if (of_state ? !late && work != Work::kOther : large && work == Work::kElementwise)
      fusible.insert(writes.begin(), writes.end());
  }
  for (const Scan::State& state : e.scan.states) {
    if (too_late.contains(state.next)) return std::nullopt;
  }
  return fusible;
}

}  // namespace lodflow::linear
