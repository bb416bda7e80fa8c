#pragma once

#include "framework/optimizer.h"
#include "framework/program.h"

namespace lodflow {

/// Those of the `parameters` that any of the patterns stands for.
NameSet Matching(const ParameterPatterns& patterns, const Names& parameters);

/// Throws if a pattern stands for none. The message begins "cannot `verb`".
void CheckPatterns(const ParameterPatterns& patterns, const Names& parameters,
                   std::string_view verb);

}  // namespace lodflow
