#pragma once

#include "framework/program.h"

namespace lodflow {

/// Gives a verified program that was saved with its gradient operators, as Fluid writes them, the
/// form that framework/autodiff/backward.h makes:
///
/// 1. Fluid's while_grad and conditional_block_grad list gradients to bind before each step and to
///    merge after it. Those lists become operators.
/// 2. Each operator that reads a gradient which may not have been written gets zeros for it.
/// 3. A gradient block sees the values that outer tensors had in the step that it undoes. A counter
///    that the block rewinds itself is left to it.
void AdoptFluidGradients(ProgramDesc& program);

}  // namespace lodflow
