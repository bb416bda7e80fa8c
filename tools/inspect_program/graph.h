#pragma once

#include <string>

#include "framework/program.h"

namespace lodflow {

/// A program in Graphviz's DOT language: operators are boxes, variables are ovals, and each
/// sub-block is a frame. Shapes are as in Listing.
std::string Graph(const ProgramDesc& program);

}  // namespace lodflow
