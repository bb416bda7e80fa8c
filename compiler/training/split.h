// Splits a program into a forward and a backward part, for a caller that computes the loss itself.
//
//   y = f(x)            y = f(x)
//                       loss, dy = @suspend(y)  The run pauses here, and resumes with dy.
//                       x@GRAD = f_grad(x, dy)
//
// The two parts stay one program, as those of a coroutine do. So the passes and the planner treat
// it like any other, and what is live at the @suspend is exactly what the forward part must save.
#pragma once

#include <string>

#include "framework/program.h"

namespace lodflow {

/// Appends the @suspend of `outputs`. Returns the name of the loss to differentiate, which stands
/// for whatever the caller computes from them.
std::string AppendSuspend(ProgramDesc& program, const Names& outputs);

}  // namespace lodflow
