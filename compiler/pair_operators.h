#pragma once

#include "framework/program.h"

namespace lodflow {

/// Joins two operators of block 0 that do not depend on each other into one `<type>_pair`, where
/// that exists. This is how the two directions of a recurrent layer run side by side. The second
/// one's slots and attributes get the suffix "@2". Names must be unique.
void PairOperators(ProgramDesc& program, const Names& fetches);

}  // namespace lodflow
