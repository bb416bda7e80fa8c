// Which operators of a step a linear scan would take in, so that `hoist` and `sink` leave them
// there.
#pragma once

#include <optional>

#include "compiler/loops/scan_editor.h"

namespace lodflow::linear {

/// The results of the operators that should stay in the step: elementwise work on values that are
/// about as large as a state, and the sums that give the outputs. Work on the states of several
/// groups (recurrence.h) should not. Nothing if the next states need any other work on the old
/// ones.
std::optional<NameSet> FusibleValues(const ScanEditor& editor);

/// Throws an Obstacle that names such work, if there is any.
void CheckElementwise(const ScanEditor& editor);

}  // namespace lodflow::linear
