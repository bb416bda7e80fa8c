// The registered operators, described from their schemas.
#pragma once

#include <string>

namespace lodflow {

/// For a terminal: one operator, or all.
std::string OperatorHelp(const std::string& type);
std::string OperatorList();
/// docs/operators.md
std::string OperatorPage();

}  // namespace lodflow
