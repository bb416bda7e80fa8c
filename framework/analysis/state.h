// What operators write back to parameters, as `batch_norm` does with its running statistics.
#pragma once

#include <map>
#include <string>

#include "framework/program.h"

namespace lodflow {

/// Is in the message of a run that is refused because a parameter would stop being finite.
inline constexpr std::string_view kNotFinite = "not finite, so this step has changed nothing";

/// For each StateOutput of `op` whose input is a parameter: the output's slot, and that parameter.
std::map<std::string, std::string> StateOf(const ProgramDesc& program, int block, const OpDesc& op);

}  // namespace lodflow
