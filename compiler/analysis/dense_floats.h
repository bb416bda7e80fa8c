#pragma once

#include <map>
#include <string>

#include "framework/program.h"

namespace lodflow {

/// The variables that always hold a dense tensor of one type, float32 or float64, with what is
/// known of their shapes. Whatever derives from a gradient is left out, since it may be sparse.
/// Names must be unique.
std::map<std::string, Dims> DenseFloats(const ProgramDesc& program);

}  // namespace lodflow
