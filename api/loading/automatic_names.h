// A layer without a name is numbered as it is made: `linear_0`, or in Fluid `fc_0`. So in another
// program, the same name may be another layer's.
#pragma once

#include "framework/program.h"

namespace lodflow {

/// Throws if one of `parameters` has an automatic name, and its layer has another place in `stored`
/// than in `program`. Warns if the programs do not show whether it has.
void CheckAutomaticNames(const ProgramDesc& program, const ProgramDesc& stored,
                         const Names& parameters);

}  // namespace lodflow
