#include "compiler/cells/end_states.h"

#include <algorithm>

#include "compiler/analysis/properties.h"
#include "framework/gradient.h"
#include "operators/tensor/fill.h"

namespace lodflow::cells {
namespace {

bool IsZeros(const ScanEditor& e, const std::string& initial) {
  const OpDesc* fill = e.ReachingDefinition(initial, "fill_constant_batch_size_like");
  return fill != nullptr && !e.loops.kept.contains(initial) && FilledValue(*fill) == 0 &&
         fill->Reads() == Names{e.scan.like} && AttrOf<int>(*fill, "input_dim_idx") == 0;
}

// The same rows in the batch's order, or nothing if the program does not have them so.
std::string Unranked(const ScanEditor& e, const std::string& initial) {
  const OpDesc* sort = e.ReachingDefinition(initial, "reorder_lod_tensor_by_rank");
  const bool found =
      sort != nullptr && e.CanBypass(initial) && sort->Input("RankTable")[0] == e.scan.table;
  return found ? sort->Input("X")[0] : "";
}

// Whether an operator takes the row of each sequence's last step, and zeros for an empty one.
bool TakesLastStep(const ScanEditor& e, const OpDesc& op) {
  const auto is_used = [&](const std::string& name) {
    return e.IsRead(name) || e.loops.kept.contains(name);
  };
  return op.type == "sequence_pool" && IsBuiltIn(op.type) &&
         AttrOf<std::string>(op, "pooltype") == (e.scan.reverse ? "FIRST" : "LAST") &&
         AttrOf<double>(op, "pad_value") == 0 &&
         std::ranges::none_of(op.Output("MaxIndex"), is_used);
}

}  // namespace

FirstStates::FirstStates(const ScanEditor& e, bool may_be_absent) {
  const auto is_absent = [&](const Scan::State& state) {
    return may_be_absent && IsZeros(e, state.initial);
  };
  ranked = std::ranges::any_of(e.scan.states, [&](const Scan::State& state) {
    return !is_absent(state) && Unranked(e, state.initial).empty();
  });
  for (const Scan::State& state : e.scan.states) {
    const std::string given = ranked ? state.initial : Unranked(e, state.initial);
    names.push_back(is_absent(state) ? std::string(kEmptyName) : given);
  }
}

Names TakeOverLastStates(ScanEditor& e,
                         const std::function<std::string(const std::string&, size_t)>& place_for) {
  Names finals(e.scan.states.size(), std::string(kEmptyName));
  for (const auto& [outer, inner] : e.scan.outputs) {
    const auto state = std::ranges::find(e.scan.states, inner, &Scan::State::next);
    if (state == e.scan.states.end() || !e.CanBypass(outer) || e.Writers(outer) != 1 ||
        e.ShapeOf(outer).NumLevels() != 1)
      continue;
    const auto s = state - e.scan.states.begin();
    std::string last;
    for (const size_t i : e.Readers(outer)) {
      OpDesc& op = e.outer_ops()[i];
      if (i <= e.index || !TakesLastStep(e, op) || (last.empty() && finals[s] != kEmptyName))
        continue;
      if (last.empty()) finals[s] = place_for(last = e.NewOuter(outer), s);
      op = AssignOp(last, op.Output("Out")[0]);
    }
  }
  return finals;
}

}  // namespace lodflow::cells
