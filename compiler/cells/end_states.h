// An operator that takes a scan's place can often read its first states and write its last ones in
// the batch's own order, which saves sorting the former and pooling the latter.
#pragma once

#include <functional>

#include "compiler/loops/scan_editor.h"

namespace lodflow::cells {

struct FirstStates {
  /// With `may_be_absent`, one of zeros has kEmptyName.
  FirstStates(const ScanEditor& editor, bool may_be_absent);

  Names names;
  /// Whether they are in the order of the rank table after all.
  bool ranked;
};

/// Gives each last state to the operators that would pool it from the states of all steps. Returns
/// where to write each, or kEmptyName. `place_for(name, state)` says where, so that `name` gets it.
Names TakeOverLastStates(ScanEditor& editor,
                         const std::function<std::string(const std::string&, size_t)>& place_for);

}  // namespace lodflow::cells
