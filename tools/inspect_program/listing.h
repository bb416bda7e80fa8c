#pragma once

#include <string>

#include "framework/program.h"

namespace lodflow {

/// A program for people to read: its inputs, parameters and fetches, then its operators with the
/// shape and LoD depth of each result. Shapes are inferred, or as declared if some operator is
/// unknown. The program's blocks must be linked.
std::string Listing(const ProgramDesc& program);

/// Only the operators of a block and of those inside it, as `results = type(arguments)`.
std::string OperatorListing(const ProgramDesc& program, int block = 0,
                            const std::string& indent = "  ");

}  // namespace lodflow
