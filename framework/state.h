// What operators write back to parameters, as `batch_norm` does with its running statistics.
#pragma once

#include <map>
#include <string>

#include "framework/program.h"

namespace lodflow {

/// For each StateOutput of `op` whose input is a parameter: the output's slot, and that parameter.
std::map<std::string, std::string> StateOf(const ProgramDesc& program, int block, const OpDesc& op);

}  // namespace lodflow
