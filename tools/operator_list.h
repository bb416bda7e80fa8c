// The registered operators, described from their schemas.
#pragma once

#include <string>

namespace lodflow {

/// For a terminal.
std::string OperatorList();
/// docs/operators.md
std::string OperatorPage();

}  // namespace lodflow
