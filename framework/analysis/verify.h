#pragma once

#include "framework/program.h"

namespace lodflow {

/// The types in the program that no registered operator has.
NameSet UnknownOperators(const ProgramDesc& program);

/// Checks a program from a file or a builder, and fills in all that a person may leave out. Throws
/// for unknown operators, for missing or unknown slots, and for shapes that cannot fit.
void Verify(ProgramDesc& program);

}  // namespace lodflow
