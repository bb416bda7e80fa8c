#pragma once

#include "framework/program.h"

namespace lodflow {

/// Joins two operators of block 0 that do not depend on each other into one `<type>_pair`, where
/// that exists. This is how the two directions of a recurrent layer run side by side. The second
/// one's slots and attributes get the suffix "@2". Names must be unique.
void PairOperators(ProgramDesc& program, const Names& fetches);

/// The same for two products of one input that follow each other, as those of such a layer then do.
/// On a GPU, small ones can then share a launch.
void PairGemms(ProgramDesc& program, const Names& fetches);

}  // namespace lodflow
