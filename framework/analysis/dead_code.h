#pragma once

#include "framework/program.h"

namespace lodflow {

/// Removes the operators that lead neither to one of `roots` nor to a persistable variable. A plan
/// leaves those out too, but only after a pass may have merged them with others. Names must be
/// unique.
void RemoveDeadOperators(ProgramDesc& program, const NameSet& roots);

}  // namespace lodflow
