// Passes for programs that were saved with their gradient operators, as Fluid writes them.
// Afterwards the program has the form that framework/backward.h makes.
#pragma once

#include "framework/program.h"

namespace lodflow {

/// Fluid's while_grad and conditional_block_grad list gradients to bind before each step and to
/// merge after it. This turns those lists into operators.
void LowerBlockGradients(ProgramDesc& program);

/// Gives zeros to each operator that reads a gradient which may not have been written.
void CompleteMissingGradients(ProgramDesc& program);

/// Lets a gradient block see the values that outer tensors had in the step that it undoes. A
/// counter that the block rewinds itself is left to it.
void SaveOuterValues(ProgramDesc& program);

/// All three, on a verified program.
void AdoptFluidGradients(ProgramDesc& program);

}  // namespace lodflow
