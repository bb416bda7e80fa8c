#pragma once

#include <string>

#include "framework/program.h"

namespace lodflow {

struct BackwardRequest {
  /// The gradients are those of the sum of this tensor.
  std::string loss;
  /// Variables whose gradient is computed whatever they declare, even if it is zero.
  Names wanted;
  /// Parameters whose gradient is computed if the loss depends on them.
  Names parameters;
  /// The variables that will be fed.
  Names feeds;
};

/// Appends operators that leave the gradient of each variable `x` of the request in `x@GRAD`, and
/// returns the parameters that have one. The program's names must be unique (MakeNamesUnique).
///
/// If `x` is overwritten, `x@GRAD` is the gradient of its first value. If that comes from inside a
/// sub-block, which need not run, it is the gradient of the last value.
Names AppendBackward(ProgramDesc& program, const BackwardRequest& request);

/// Whether the program came with gradient or optimizer operators.
bool HasBackward(const ProgramDesc& program);

/// Removes the gradient and optimizer operators that a program was saved with.
void RemoveBackward(ProgramDesc& program);

}  // namespace lodflow
